"""A model for lm-evaluation-harness. Importing this module registers it as "dlmfast"."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import warnings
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

from .. import __version__
from ..evaluation import metrics
from ..evaluation.run import BATCHES
from ..evaluation.settings import Settings, policy_name
from ..evaluation.source import Source
from ..evaluation.timing import TimedEngine
from ..models.info import describe
from ..options import DEFAULT_POLICY, DecodeParams, EngineConfig, LoadConfig, options_of
from ..sampling import policies
from ..text import likelihood
from ..text.completion import Completion
from ..text.prompts import Prompt, PromptEncoder
from ..text.text_engine import TextEngine
from ..utils.checks import integer, real, unknown
from ..utils.limits import MAX_DRAWS
from ..utils.text import encode_bare, render_chat, stand_in_template

__all__ = ["DiffusionLM"]

_DECODING = options_of(DecodeParams, EngineConfig)
_LOADING = options_of(LoadConfig)
# The longest window of a text that `loglikelihood_rolling` scores at once, unless the model is shorter.
WINDOW = 2048
BOUND = "a diffusion model's log-likelihood is an estimated lower bound, so its perplexity is an upper bound"
_KNOWN = ("pretrained", "mc_num", "regex", "json_schema", *_DECODING, *_LOADING)


@register_model("dlmfast")
class DiffusionLM(LM):
    """docs/lm-eval.md describes the arguments."""

    # Receives `get_model_info`'s result. It is for `dlmfast lm-eval`, which never sees the instance.
    on_report: ClassVar[Callable[[dict[str, Any]], object] | None] = None

    def __init__(
        self,
        pretrained: Any = None,
        *,
        policy: Any = None,
        mc_num: int = 128,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        trust_remote_code: Any = None,  # lm-eval passes on its own flag, which is for data sets. No model code runs.
        **options: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise ValueError("name a model, as in --model_args pretrained=GSAI-ML/LLaDA-8B-Instruct")
        if max_batch_size is not None or not str(batch_size).isdecimal():
            raise ValueError(
                f"dlmfast does not search for a batch size; give --batch_size a number, not {batch_size!r}"
            )
        policy = _with_parameters(policy, {key: options.pop(key) for key in list(options) if key not in _KNOWN})
        options = {key: _as_meant(key, value) for key, value in options.items()}
        loading = LoadConfig(**{key: options.pop(key) for key in _LOADING.keys() & options.keys()})
        # A mistake in any argument is refused here, before the model loads.
        settings = Settings(task="qa", policy=policy, batch_size=int(batch_size), **options)
        self.seed, self.draws = settings.seed, integer("mc_num", mc_num, 1, MAX_DRAWS)

        source = Source(pretrained, loading)
        (self.model, self.tokenizer), self.name = source.get(), source.name
        self.info = describe(self.model, torch.device("cpu"))
        self._device = self.info.device
        self.settings = dataclasses.replace(settings, policy=self.info.decoding.policy if policy is None else policy)
        self.policy = policy_name(self.settings.policy)
        keywords = self.settings.decode_keywords(self.tokenizer, self.info.mask_id)
        # Only what the user gave overrides a task's own sampling.
        self.options = {key: value for key, value in keywords.items() if key != "temperature" or key in options}
        self.encoder = PromptEncoder(self.tokenizer)
        # A likelihood's passes are all first ones, so only an exact cache can help them.
        config = self.settings.keywords(EngineConfig) | {"cache": None, "lookahead": 0}
        scoring = {key: keywords[key] for key in (*likelihood.OPTIONS, "banned_ids") if key in keywords}
        self.scorer = likelihood.Scorer(TextEngine(self.model, self.tokenizer, **config), self.encoder, scoring)
        self.bounded = False  # whether a perplexity has been asked for
        self.counts: dict[str, Any] = dict.fromkeys(metrics.COUNTS, 0)

    @functools.cached_property
    def engine(self) -> TimedEngine:
        """Built on first use: scoring has its own, and works for a model that the `cache` does not suit."""
        return TimedEngine(self.model, self.tokenizer, **self.settings.keywords(EngineConfig))

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        self.scorer.engine.engine.reset_prefix_cache()  # frees its memory
        repeats: Counter[str] = Counter()
        asked = []
        for context, wishes in (request.args for request in requests):
            seed = self._seed(context, repeats[context])
            asked.append((context, wishes, _sampling(wishes) | self.options | {"seed": seed}))
            repeats[context] += 1
        answers, size = [], BATCHES * self.settings.batch_size
        for start in _shown(range(0, len(asked), size), "generating", disable_tqdm):
            completions = {
                Completion(Prompt(self.encoder.context(context) or self.scorer.opening()), options): (context, wishes)
                for context, wishes, options in asked[start : start + size]
            }
            try:
                self.engine.measure(completions, self._count)
            finally:
                self.engine.engine.reset_prefix_cache()  # scoring may come next, and needs the memory
            for completion, (context, wishes) in completions.items():
                stops = wishes.get("until") or []
                answers.append(answer := completion.text_before([stops] if isinstance(stops, str) else stops))
                self.counts["cut_off"] += completion.truncated and answer == completion.text
                self.cache_hook.add_partial("generate_until", (context, wishes), answer)
        return answers

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        answers = []
        for request in _shown(requests, "scoring", disable_tqdm):
            pair, stream = self.scorer.pair(*request.args), np.random.default_rng(self._seed(*request.args))
            answers.append((self.scorer.estimate([pair], self.draws, [stream])[0], self.scorer.is_greedy(pair)))
            self.cache_hook.add_partial("loglikelihood", request.args, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """A lower bound for each text, in windows that see only the token before them."""
        warnings.warn(BOUND, stacklevel=2)
        self.bounded, size, answers = True, min(self.info.max_length or WINDOW, WINDOW) - 1, []
        for request in _shown(requests, "scoring", disable_tqdm):
            tokens = self.scorer.opening()
            tokens += encode_bare(self.tokenizer, request.args[0])
            pairs = [self.scorer.pair([tokens[at - 1]], tokens[at : at + size]) for at in range(1, len(tokens), size)]
            stream = np.random.default_rng(self._seed(*request.args))
            answers.append(sum(self.scorer.estimate(pairs, self.draws, [stream] * len(pairs)), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, answers[-1])
        return answers

    @property
    def tokenizer_name(self) -> str:
        return self.name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """lm-eval names its cached prompts by this text, so it holds the variables too."""
        if not chat_template:
            return None
        template = stand_in_template(self.tokenizer) or self.tokenizer.chat_template
        variables = [f"{{% set {name} = {value!r} %}}" for name, value in self.info.template_defaults.items()]
        return "".join([*variables, template]) if variables else template

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        turns = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return render_chat(self.tokenizer, chat_history, **turns, **self.info.template_defaults)

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval merges this into its results' `config` after the run. The rates are None if nothing was generated."""
        rates = metrics.rates(self.counts)
        speeds = {name: rates[name] for name in ("tokens_per_forward", "answer_tps", "srr", "tps")}
        info = {"dlmfast_version": __version__, "policy": self.policy, "quantize": self.info.quantize, **speeds}
        info |= {"answers": self.counts["traces"], "cut_off": self.counts["cut_off"]}
        info |= {"perplexity_note": BOUND} if self.bounded else {}
        if DiffusionLM.on_report is not None:
            DiffusionLM.on_report(info)
        return info

    def _count(self, completion: Completion, seconds: float) -> None:
        assert completion.output is not None
        self.counts["traces"] += 1
        self.counts["positions"] += completion.committed
        self.counts["tokens"] += len(completion.output.token_ids)
        self.counts["forwards"] += completion.output.forwards
        self.counts["seconds"] += seconds

    def _seed(self, *request: Any) -> int:
        """From the request itself, so that the batch and the order of the tasks change nothing."""
        return int.from_bytes(hashlib.sha256(json.dumps([self.seed, *request]).encode()).digest()[:8], "big")


def _with_parameters(policy: Any, parameters: dict[str, Any]) -> Any:
    """lm-eval splits its arguments at commas, so a policy's later parameters arrive as arguments of their own."""
    policy = DEFAULT_POLICY if policy is None and parameters else policy
    name = policies.split(policy)[0] if isinstance(policy, str) else None
    for key in parameters:
        if name is None or (name in policies.BUILT_IN and key not in policies.defaults(name)):
            raise unknown("model argument", key, [*_KNOWN, *(policies.defaults(name) if name else ())])
    listed = ",".join(f"{key}={'none' if value is None else value}" for key, value in parameters.items())
    return f"{policy}{',' if ':' in policy else ':'}{listed}" if listed else policy


def _as_meant(key: str, value: Any) -> Any:
    """Undoes lm-eval's guess at an argument's type."""
    option = (_DECODING | _LOADING).get(key)
    if key == "cache" and value is None:
        return "none"
    if key in ("revision", "regex") and value is not None:
        return str(value)
    if option is not None and option.kind.type is list and isinstance(value, str):
        # A comma would end the argument, so ids are separated by spaces.
        return [int(each) if each.isdecimal() else each for each in value.split()]
    return value


def _sampling(wishes: dict[str, Any]) -> dict[str, Any]:
    """What a task's generation_kwargs ask of sampling."""
    temperature = real("temperature", wishes.get("temperature", 1.0 if wishes.get("do_sample") else 0.0), ends="[)")
    if wishes.get("do_sample") is False or not temperature:
        return {}
    return {"temperature": temperature} | {key: wishes[key] for key in ("top_p", "top_k") if (wishes.get(key) or 0) > 0}


def _shown(items: Sequence[Any], label: str, hidden: bool) -> Iterable[Any]:
    console = Console(stderr=True)
    return track(items, label, console=console) if console.is_terminal and not hidden else items
