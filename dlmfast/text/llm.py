"""`LLM`: prompts and conversations in, text out."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ..automata.constraint import Constraint
from ..loading.api import load
from ..models.info import unwrap
from ..options import ChatParams, DecodeParams, EngineConfig, LoadConfig, TextParams, UnknownOption, options_of, split
from ..sampling.sampler import new_generator
from ..utils.checks import integer, one_of
from ..utils.limits import MAX_SAMPLES
from . import likelihood
from .completion import Completion, CompletionOutput, sample_seed
from .prompts import Prompt, PromptEncoder, build_constraint, is_batch, is_ids, read_grammar, read_stops
from .text_engine import TextEngine, raise_error


class LLM:
    """A model with its tokenizer and an `Engine`. docs/text.md describes it.

    `LLM(name, **options)` takes the keywords of `load` and `Engine`. `LLM(model, tokenizer, **options)` takes a model
    that is already loaded, and the keywords of `Engine`. `chat_template_kwargs` and `reasoning_tags` are defaults
    for every conversation.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        chat_template_kwargs: Any = None,
        reasoning_tags: tuple[str, str] | None = None,
        **options: Any,
    ) -> None:
        chat = ChatParams(chat_template_kwargs=chat_template_kwargs, reasoning_tags=reasoning_tags)
        self._reasoning_tags = chat.reasoning_tags
        loading, self._config = split(options, LoadConfig, EngineConfig)
        EngineConfig(**self._config)  # reports a mistake before the weights are read
        if isinstance(model, str | os.PathLike):
            model, tokenizer = load(model, **loading, **({} if tokenizer is None else {"tokenizer": tokenizer}))
        elif not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise ValueError("LLM takes a model's name or folder, or a loaded model and its tokenizer")
        elif loading:
            raise ValueError(f"{', '.join(loading)} applies to loading, and this model is already loaded")
        self.model, self.tokenizer = model, tokenizer
        self._text_engine = TextEngine(model, tokenizer, **self._config)
        self.engine = self._text_engine.engine
        variables = self.engine.info.template_variables(chat.chat_template_kwargs)
        self._encoder = PromptEncoder(tokenizer, variables=variables)
        self._engines_in_use = weakref.WeakSet([self._text_engine])

    def generate(
        self,
        prompts: Any,
        n: int = 1,
        stop: str | Sequence[str] | None = None,
        regex: str | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
        *,
        suffix: Any = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[CompletionOutput]:
        """Continues each prompt, which is text or token ids. Returns `n` outputs for each prompt, in order.

        No chat template is applied. With a `suffix`, the answer fills the positions between the prompt and that.
        """
        prompts = list(prompts) if is_batch(prompts) else [prompts]
        suffixes = (
            _for_each_prompt("suffix", list(suffix), len(prompts)) if is_batch(suffix) else [suffix] * len(prompts)
        )
        encoded = list(map(self._encoder.plain, prompts, suffixes))
        engine, completions = self._prepare(encoded, n, stop, regex, json_schema, choices, options)
        return engine.run(completions, progress=use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        n: int = 1,
        stop: str | Sequence[str] | None = None,
        regex: str | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[CompletionOutput]:
        """Answers one conversation, or each in a list of them. Returns `n` outputs for each, in order.

        The options include `tools`, `tool_choice`, `chat_template_kwargs` and the others of `ChatParams`.
        """
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        params = self._take_chat_params(options)
        encoded = [self._encoder.chat(conversation, params) for conversation in (messages if several else [messages])]
        engine, completions = self._prepare(encoded, n, stop, regex, json_schema, choices, options)
        return engine.run(completions, progress=use_tqdm)

    def stream(
        self,
        prompt: Any,
        n: int = 1,
        stop: str | Sequence[str] | None = None,
        regex: str | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
        **options: Any,
    ) -> Stream:
        """Yields one answer's text as it becomes final. Text or ids go as to `generate`, messages as to `chat`."""
        if n != 1:
            raise ValueError(f"a stream has one answer, so n must be 1, not {n!r}")
        if isinstance(prompt, str) or is_ids(prompt):
            encoded = self._encoder.plain(prompt, options.pop("suffix", None))
        else:
            encoded = self._encoder.chat(prompt, self._take_chat_params(options))
        engine, (completion,) = self._prepare([encoded], n, stop, regex, json_schema, choices, options)
        completion.stream = True
        return Stream(engine, completion)

    def loglikelihood(
        self, contexts: Any, continuations: Any, mc_num: int = 128, seed: int | None = None, **options: Any
    ) -> list[float]:
        """For each pair of texts or ids, a lower bound on log p(continuation | context), in nats.

        It is estimated from up to `mc_num` passes for each block. docs/rollouts.md describes it, and the `options`.
        """
        for name in options:
            one_of("option of loglikelihood", name, likelihood.OPTIONS)
        scorer = likelihood.Scorer(self._text_engine, self._encoder, options)
        before, after = likelihood.as_list("contexts", contexts), likelihood.as_list("continuations", continuations)
        if len(before) != len(after):
            raise ValueError(
                f"loglikelihood takes pairs, and has {len(before)} contexts for {len(after)} continuations"
            )
        pairs = [scorer.pair(*each) for each in zip(before, after, strict=True)]
        # All pairs get the same masks, so a pair's value does not depend on the others, and differences are steadier.
        shared = int(new_generator(DecodeParams(seed=seed).seed).integers(2**62))
        return scorer.estimate(pairs, mc_num, (new_generator(shared) for _ in pairs))

    def update_weights(self, named_tensors: Any, *, peft_config: Any = None, merged: bool | None = None) -> None:
        """Overwrites weights in place, from a trainer's model or tensors: all, or none. See docs/training.md."""
        model = unwrap(self.model)
        if not hasattr(model, "update_weights"):
            raise ValueError(f"update_weights needs a diffusion model from load or convert, not {type(model).__name__}")
        with contextlib.ExitStack() as stack:
            for text_engine in list(self._engines_in_use):
                stack.enter_context(text_engine.exclusive())
                if text_engine.engine.busy:
                    raise ValueError("an answer is still being decoded; finish or close it before update_weights")
            model.update_weights(named_tensors, peft_config=peft_config, merged=merged)

    def _take_chat_params(self, options: dict[str, Any]) -> ChatParams:
        given = {name: options.pop(name) for name in options_of(ChatParams) if name in options}
        given.setdefault("reasoning_tags", self._reasoning_tags)
        return ChatParams(**given)

    def _prepare(
        self,
        prompts: list[Prompt],
        n: int,
        stop: Any,
        regex: Any,
        json_schema: Any,
        choices: Any,
        keywords: dict[str, Any],
    ) -> tuple[TextEngine, list[Completion]]:
        n, stops = integer("n", n, least=1, most=MAX_SAMPLES), read_stops(stop)
        for name in ("max_tokens", "max_new_tokens"):  # vLLM's name, and transformers'
            if name in keywords:
                raise UnknownOption(f"{name} is called gen_length here")
        for name in keywords.keys() & {"suffix", *options_of(ChatParams)}:
            raise UnknownOption(f"{name} applies to {'a plain prompt' if name == 'suffix' else 'messages'} only")
        options, config, for_text = split(keywords, DecodeParams, EngineConfig, TextParams)
        params = TextParams(**for_text)
        seeds = _seeds(options.pop("seed", None), len(prompts), n)
        given = options.pop("constraint", None)
        checked = DecodeParams(**options)
        options = {name: getattr(checked, name) for name in options}
        asked = read_grammar(regex, json_schema, choices)
        if asked is not None and given is not None:
            raise ValueError("give either constraint, or one of regex, json_schema and choices")
        constrained = self._constrain(prompts, _for_each_prompt("constraint", given, len(prompts)), asked)
        completions = [
            Completion(prompt, options | {"seed": seed, "constraint": constraint}, stops, params=params)
            for (prompt, constraint), prompt_seeds in zip(constrained, seeds, strict=True)
            for seed in prompt_seeds
        ]
        return self._engine_for(config), completions

    def _constrain(self, prompts: list[Prompt], given: Sequence[Any], asked: Any) -> Iterator[tuple[Prompt, Any]]:
        """Each prompt with the constraint of its whole answer, in which reasoning and tool calls have their places."""
        last, built = None, None
        for prompt, constraint in zip(prompts, given, strict=True):
            if constraint is not None and not isinstance(constraint, Constraint):
                raise ValueError(f"constraint must be a dlmfast.Constraint, not {constraint!r}")
            prompt = prompt.constrained(asked if constraint is None else constraint.source)
            wanted = prompt.reply.grammar()
            if constraint is None or wanted is not prompt.reply.text:
                constraint = built if wanted == last else build_constraint(self.tokenizer, wanted)
                last, built = wanted, constraint
            yield prompt, constraint

    def _engine_for(self, config: dict[str, Any]) -> TextEngine:
        """A call that changes an option of the engine, such as `cache`, gets an engine of its own."""
        config = self._config | config
        if EngineConfig(**config) == EngineConfig(**self._config):
            return self._text_engine
        text_engine = TextEngine(self.model, self.tokenizer, **config)
        self._engines_in_use.add(text_engine)
        return text_engine


class Stream(Iterator[str]):
    """The pieces of one answer's text. Closing or dropping it frees the request."""

    _closed = True

    def __init__(self, engine: TextEngine, completion: Completion) -> None:
        engine.add([completion])
        self._engine, self._completion, self._sent, self._closed = engine, completion, 0, False

    @property
    def output(self) -> CompletionOutput | None:
        """The whole answer, once it has ended."""
        return self._completion.output

    def __next__(self) -> str:
        try:
            while not self._closed:
                done, text = self._completion.done, self._completion.text
                if len(text) > self._sent:
                    piece, self._sent = text[self._sent :], len(text)
                    return piece
                if done:
                    raise_error(self._completion)
                    break
                self._engine.step()
            raise StopIteration
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._engine.abort([self._completion])

    __del__ = close

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _seeds(seed: Any, prompts: int, n: int) -> list[list[int | None]]:
    """The seed of each sample of each prompt. A prompt with a seed of its own draws what it draws alone."""
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    shared = not isinstance(seed, list | tuple | range)
    seeds = [DecodeParams(seed=each).seed for each in _for_each_prompt("seed", seed, prompts)]
    return [[sample_seed(each, i if shared else 0, j) for j in range(n)] for i, each in enumerate(seeds)]


def _for_each_prompt(name: str, value: Any, prompts: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple | range):
        return [value] * prompts
    if len(value) != prompts:
        raise ValueError(f"{name} must be one value, or one for each of the {prompts} prompts, not {len(value)}")
    return value
