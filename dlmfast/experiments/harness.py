"""A model for lm-evaluation-harness. Importing this module registers it as "dlmfast"."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import lm_eval.models  # noqa: F401  (first: lm-eval skips its own models once any other is registered)
import numpy as np
import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from rich.console import Console
from rich.progress import track

from .. import __version__, policies
from ..engine.api import decode
from ..evaluation import metrics
from ..evaluation.run import BATCHES
from ..evaluation.settings import Settings, policy_name
from ..evaluation.source import Source
from ..evaluation.tasks.base import cut
from ..models.info import describe
from ..policies.imported import read_policy
from ..utils import text
from ..utils.checks import integer, one_of, real, unknown
from .likelihood import Scorer

__all__ = ["DiffusionLM"]

_DECODING = ("gen_length", "block_length", "cache", "temperature", "top_p", "top_k", "cfg_scale", "seed", "backend")
_OWN = ("pretrained", "policy", "mc_num", "stop_at_eos", "dtype", "revision", *_DECODING)


@register_model("dlmfast")
class DiffusionLM(LM):
    """docs/lm-eval.md describes the arguments."""

    on_report: ClassVar[Callable[[dict[str, Any]], object] | None] = (
        None  # for the command, which never sees the instance
    )

    def __init__(
        self,
        pretrained: Any = None,
        *,
        policy: Any = "dico",
        mc_num: int = 128,
        stop_at_eos: bool = True,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str = "auto",
        dtype: str = "auto",
        revision: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise ValueError("name a model, as in --model_args pretrained=GSAI-ML/LLaDA-8B-Instruct")
        if max_batch_size is not None or not str(batch_size).isdecimal():
            raise ValueError(
                f"dlmfast does not search for a batch size; give --batch_size a number, not {batch_size!r}"
            )
        one_of("stop_at_eos", stop_at_eos, (True, False))
        policy = _with_parameters(policy, {key: options.pop(key) for key in list(options) if key not in _DECODING})
        # Only for its checks, which then cost no model load.
        checked = Settings("qa", policy=policy, batch_size=int(batch_size), **options)
        self.seed, self.draws, self.policy = checked.seed, integer("mc_num", mc_num, 1), policy_name(policy)
        self.options = {key: getattr(checked, key) for key in options if key != "seed" and options[key] is not None}
        self.options |= {"batch_size": checked.batch_size, "stop_at_eos": stop_at_eos}
        self.options["policy"] = read_policy(policy) if isinstance(policy, str) else policy

        source = Source(pretrained, device, dtype, None if revision is None else str(revision))
        (self.model, self.tokenizer), self.name = source.get(), source.name
        self.info = describe(self.model, torch.device("cpu"))
        self._device = self.info.device
        mask_id = self.tokenizer.mask_token_id if self.info.mask_id is None else self.info.mask_id
        self.scorer = Scorer(self.model, self.info, mask_id, checked.batch_size, checked.cfg_scale)
        self.counts: dict[str, Any] = dict.fromkeys(metrics.COUNTS, 0)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        repeats: Counter[str] = Counter()
        groups: dict[str, list[tuple[int, int]]] = {}
        for at, request in enumerate(requests):
            context, wishes = request.args
            groups.setdefault(json.dumps(_sampling(wishes)), []).append((at, self._seed(context, repeats[context])))
            repeats[context] += 1
        size = BATCHES * self.options["batch_size"]
        chunks = [(key, group[at : at + size]) for key, group in groups.items() for at in range(0, len(group), size)]
        answers = [""] * len(requests)
        for key, chunk in _shown(chunks, "generating", disable_tqdm):
            prompts = [self._encode(requests[at].args[0]) or self._opening() for at, _ in chunk]
            written = self._decode(prompts, [seed for _, seed in chunk], json.loads(key) | self.options)
            for (at, _), answer in zip(chunk, written, strict=True):
                stops = requests[at].args[1].get("until") or []
                answers[at] = cut(answer, [stops] if isinstance(stops, str) else stops)
                self.cache_hook.add_partial("generate_until", requests[at].args, answers[at])
        return answers

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        answers = []
        for request in _shown(requests, "scoring", disable_tqdm):
            context, target = self._encode_pair(*request.args)
            self.info.check_length(len(context) + len(target))
            rng = np.random.default_rng(self._seed(*request.args))
            estimate = self.scorer.estimate(context, target, self.draws, rng) if target else 0.0
            answers.append((estimate, self.scorer.is_greedy(context, target)))
            self.cache_hook.add_partial("loglikelihood", request.args, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        raise ValueError("dlmfast has no loglikelihood_rolling, so it cannot run a perplexity task")

    @property
    def tokenizer_name(self) -> str:
        return self.name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        turns = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **turns)

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval merges this into its results' `config` after the run. The rates are None if nothing was generated."""
        rates = metrics.rates(self.counts)
        speeds = {name: rates[name] for name in ("srr", "tps", "tokens_per_forward", "answer_tps")}
        info = {"dlmfast_version": __version__, "policy": self.policy, **speeds}
        if DiffusionLM.on_report is not None:
            DiffusionLM.on_report(info)
        return info

    def _decode(self, prompts: list[list[int]], seeds: list[int], options: dict[str, Any]) -> Iterable[str]:
        options = options | {"mask_id": self.scorer.mask_id}
        if not self.counts["forwards"]:  # a warm-up, so that compiling kernels is not timed
            decode(self.model, prompts[: options["batch_size"]], seed=0, **options | self._short())
        result = decode(self.model, prompts, seed=seeds, **options)
        kept = [text.before_end(row, self.info.end_ids) for row in result.tokens.tolist()]
        counts = {"positions": int((result.order >= 0).sum()), "tokens": sum(map(len, kept)), "seconds": result.seconds}
        for name, count in (counts | {"forwards": int(result.forwards.sum())}).items():
            self.counts[name] += count
        return (text.to_text(self.tokenizer, ids) for ids in kept)

    def _short(self) -> dict[str, Any]:
        """A GPU captures a graph for each shape, so only a CPU's warm-up can be cut short."""
        return {} if self.info.device.type == "cuda" else {"gen_length": 2}

    def _encode(self, prompt: str) -> list[int]:
        # A chat template writes the opening token itself.
        if self.tokenizer.bos_token and prompt.startswith(self.tokenizer.bos_token):
            return self._plain(prompt)
        return text.encode(self.tokenizer, prompt, chat=False)

    def _plain(self, words: str) -> list[int]:
        return self.tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]

    def _opening(self) -> list[int]:
        """What stands for an empty context."""
        return [self.info.eos_ids[0] if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id]

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        # A word's token carries the space before it, so the context's last spaces go to the continuation.
        context, continuation = context.rstrip(), context[len(context.rstrip()) :] + continuation
        before, whole = self._encode(context), self._encode(context + continuation)
        target = whole[len(before) :] if whole[: len(before)] == before else self._plain(continuation)
        return before or self._opening(), target

    def _seed(self, *request: Any) -> int:
        """From the request itself, so that the batch and the order of the tasks change nothing."""
        return int.from_bytes(hashlib.sha256(json.dumps([self.seed, *request]).encode()).digest()[:8], "big")


def _with_parameters(policy: Any, parameters: dict[str, Any]) -> Any:
    """lm-eval splits its arguments at commas, so a policy's later parameters arrive as arguments of their own."""
    name = policies.split(policy)[0] if isinstance(policy, str) else None
    for key in parameters:
        if name is None or (name in policies.BUILT_IN and key not in policies.defaults(name)):
            raise unknown("model argument", key, [*_OWN, *(policies.defaults(name) if name else ())])
    listed = ",".join(f"{key}={'none' if value is None else value}" for key, value in parameters.items())
    return f"{policy}{',' if ':' in policy else ':'}{listed}" if listed else policy


def _sampling(wishes: dict[str, Any]) -> dict[str, Any]:
    """What a task's generation_kwargs ask of sampling."""
    temperature = real("temperature", wishes.get("temperature", 1.0 if wishes.get("do_sample") else 0.0), ends="[)")
    if wishes.get("do_sample") is False or not temperature:
        return {}
    return {"temperature": temperature} | {key: wishes[key] for key in ("top_p", "top_k") if (wishes.get(key) or 0) > 0}


def _shown(items: Sequence[Any], label: str, hidden: bool) -> Iterable[Any]:
    console = Console(stderr=True)
    return track(items, label, console=console) if console.is_terminal and not hidden else items
