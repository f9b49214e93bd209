"""Every option, declared once. Keywords, flags, sweep keys, stored configs and the server's fields derive from here.

This module does not import torch, so that `dlmfast --help` stays fast. It checks all that needs no model.
"""

# ruff: noqa: RUF009  # `_option` returns a dataclass field

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .utils.checks import integer, one_of, real, token_id, unknown
from .utils.files import parse_json
from .utils.limits import MAX_BIASED_TOKENS, MAX_LENGTH, MAX_LOOKAHEAD, MAX_STOP_LENGTH, MAX_TOP_LOGPROBS

# For a model whose family has no defaults of its own, as LLaDA and Dream have not.
DEFAULT_BLOCK_LENGTH = 128
DEFAULT_POLICY = "dico"


@dataclass(frozen=True)
class Kind:
    """The values that an option takes."""

    # The type of one value on a command line or in a file. `list` is a list of token ids. None: Python objects only.
    type: type | None
    check: Callable[[str, Any], Any]  # from the option's name and a value to that value in plain form, or ValueError
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str
    remote: bool  # whether a request to the server may set it

    def check(self, value: Any) -> Any:
        """Returns the value in plain form, so that numpy's numbers can be written as JSON, and 0 equals 0.0."""
        return None if value is None and self.default is None else self.kind.check(self.name, value)


class UnknownOption(ValueError, TypeError):
    """A keyword that names no option. It is also a TypeError, as Python's own error for an unknown keyword is."""


class TokenIds(tuple[int, ...]):
    """Ids that have been checked, so that a long list shared by many requests is checked once."""


def _token_ids(name: str, value: Any) -> TokenIds:
    if isinstance(value, TokenIds):
        return value
    value = value.tolist() if hasattr(value, "tolist") else () if value is None else value
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return TokenIds(sorted({token_id(name, each, None) for each in (value if several else [value])}))


class LogitBias(dict[str, float]):
    """A checked bias. Its keys are ids in decimal, as JSON has them."""


def _logit_bias(name: str, value: Any) -> LogitBias | None:
    if isinstance(value, LogitBias):
        return value
    value = parse_json(value, name) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map token ids to numbers, and is a {type(value).__name__}")
    integer(f"the number of tokens in {name}", len(value), most=MAX_BIASED_TOKENS)
    biases = {}
    for key, bias in value.items():
        number = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 19 else key
        biases[token_id(f"a key of {name}", number, None)] = real(f"{name}[{key}]", bias, least=-100, most=100)
    return LogitBias({str(token): biases[token] for token in sorted(biases) if biases[token]}) or None


def _boolean(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False, None):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be a name or a path, not {value!r}")
    return os.fspath(value)


def _lookahead(name: str, value: Any) -> int | str:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f"{name} must be a number of drafts or 'auto', not {value!r}")
    return value if value == "auto" else integer(name, value, most=MAX_LOOKAHEAD)


def _variables(name: str, value: Any) -> dict[str, Any]:
    value = parse_json(value, name) if isinstance(value, str) else value
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(f'{name} must map names to values, as {{"enable_thinking": false}} does')
    # These would reach `apply_chat_template` as its own arguments. One of them replaces the template, a program.
    taken = {"add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages", "tools"}
    taken |= {"return_assistant_tokens_mask", "sanitize_control_tokens", "tokenize", "tokenizer"}
    if clash := taken & value.keys():
        raise ValueError(f"{name} holds a template's own variables, and cannot set {min(clash)}")
    return dict(value)


def _tags(name: str, value: Any) -> tuple[str, str]:
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(tag, str) for tag in value)
    if not is_pair or not all(0 < len(tag.strip()) == len(tag) <= MAX_STOP_LENGTH for tag in value):
        raise ValueError(f"{name} must be an opening and a closing tag, such as <think> and </think>")
    return value[0], value[1]


def _integers(least: int, most: int | None = 2**30) -> Kind:
    return Kind(int, functools.partial(integer, least=least, most=most))


def _reals(most: float = float("inf"), ends: str = "[)") -> Kind:
    return Kind(float, functools.partial(real, most=most, ends=ends))


def _choice(*choices: str) -> Kind:
    def check(name: str, value: Any) -> str:
        one_of(name, value, choices)
        return value

    return Kind(str, check, choices)


_IDS = Kind(list, _token_ids)
_BOOLEAN = Kind(bool, _boolean)
_PATH = Kind(str, _path)
# These two are checked by the layers that know them: policies, constraints, families, devices and dtypes.
_NAME_OR_OBJECT = Kind(str, lambda _, value: value)
_OBJECT = Kind(None, lambda _, value: value)


def _option(default: Any, kind: Kind, help: str, remote: bool = False) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, "remote": remote})


class _Checked:
    def __post_init__(self) -> None:
        group: type = type(self)
        for name, option in options_of(group).items():
            object.__setattr__(self, name, option.check(getattr(self, name)))


@dataclass(frozen=True)
class DecodeParams(_Checked):
    """What may differ between the requests of one engine. None stands for the model's own value, or for "off"."""

    gen_length: int = _option(256, _integers(1, MAX_LENGTH), "answer positions")
    block_length: int | None = _option(
        None, _integers(1), "positions in a block (default: the model family's; 128 for LLaDA and Dream)", remote=True
    )
    sub_block_length: int | None = _option(
        None, _integers(1), "positions of a block that the policy finishes at a time (default: all)", remote=True
    )
    policy: Any = _option(
        None, _NAME_OR_OBJECT, "which positions a step commits (default: dico for LLaDA and Dream)", remote=True
    )
    mask_id: int | None = _option(None, _integers(0, 2**62), "the mask token (default: the model's)")
    eos_id: tuple[int, ...] | None = _option(None, _IDS, "the end tokens (default: the model's)", remote=True)
    stop_at_eos: bool = _option(True, _BOOLEAN, "stop once an end token has no mask before it", remote=True)
    temperature: float = _option(0.0, _reals(), "of the draw; 0 is greedy", remote=True)
    top_p: float | None = _option(None, _reals(1, "[]"), "draw from the likeliest tokens of this mass", remote=True)
    top_k: int | None = _option(None, _integers(1), "draw from this many of the likeliest tokens", remote=True)
    cfg_scale: float = _option(0.0, _reals(), "classifier-free guidance", remote=True)
    seed: int | None = _option(None, _integers(0, None), "makes sampling repeatable", remote=True)
    banned_ids: tuple[int, ...] = _option((), _IDS, "tokens that are never committed", remote=True)
    constraint: Any = _option(None, _OBJECT, "a Constraint that the answer must match")
    suffix_window: int | None = _option(
        None,
        _integers(0),
        "the masks after the block that the model sees, besides the last position; an approximation (default: all)",
        remote=True,
    )
    refresh_every: int = _option(
        1,
        _integers(1),
        "with a prefix or dual cache, only every so many blocks open with a whole pass; an approximation",
        remote=True,
    )
    logit_bias: Any = _option(
        None, Kind(str, _logit_bias), 'added to these tokens\' logits, as JSON: {"42": -5}', remote=True
    )


@dataclass(frozen=True)
class TextParams(_Checked):
    """What `LLM` and the server take for an answer, beside `DecodeParams`."""

    top_logprobs: int = _option(0, _integers(0, MAX_TOP_LOGPROBS), "likeliest tokens to list for each one", remote=True)
    ignore_eos: bool = _option(False, _BOOLEAN, "end tokens do not end the answer", remote=True)
    stop_token_ids: tuple[int, ...] = _option((), _IDS, "the answer ends before any of these", remote=True)
    priority: int = _option(0, _integers(-(2**63), 2**63), "the lowest starts first", remote=True)


@dataclass(frozen=True)
class ChatParams(_Checked):
    """How a conversation is written, and how its answer is read. `text/tools.py` checks the first two."""

    tools: Any = _option(None, _OBJECT, "the functions that the model may call", remote=True)
    tool_choice: Any = _option(None, _OBJECT, "auto (the default), none, required, or one tool", remote=True)
    parallel_tool_calls: bool = _option(True, _BOOLEAN, "an answer may hold several calls", remote=True)
    chat_template_kwargs: Any = _option(
        None, Kind(str, _variables), 'the chat template\'s variables, as JSON: {"enable_thinking": true}', remote=True
    )
    continue_final_message: bool = _option(False, _BOOLEAN, "the answer continues the last message", remote=True)
    reasoning_tags: tuple[str, str] | None = _option(
        None, Kind(None, _tags), "what an answer opens with between these two goes into reasoning_content"
    )


@dataclass(frozen=True)
class EngineConfig(_Checked):
    """What all requests of one engine share."""

    batch_size: int = _option(8, _integers(1), "requests decoded at a time")
    cache: str | None = _option(
        None,
        _choice("none", "prefix", "dual", "exact"),
        "the KV cache; prefix and dual are approximations (default: exact for block-causal models, else none)",
    )
    backend: str = _option("auto", _choice("auto", "torch", "cpu", "triton"), "whose kernels run")
    graphs: bool | None = _option(None, _BOOLEAN, "replay forward passes as CUDA graphs (default: on a GPU)")
    lookahead: int | str = _option(
        0, Kind(int, _lookahead, ("auto",)), "drafts of later steps to score in each pass, or auto; same tokens"
    )
    kv_cache_tokens: int | None = _option(
        None, _integers(1), "the most tokens that the KV cache may hold (default: what free memory allows)"
    )
    max_batch_tokens: int | None = _option(
        None, _integers(1), "the most token rows in a forward pass, unless one request cannot be split"
    )
    prefix_caching: bool = _option(True, _BOOLEAN, "a block-causal model reuses the keys of known prefixes")


@dataclass(frozen=True)
class LoadConfig(_Checked):
    """The keywords of `load`."""

    device: Any = _option("auto", _NAME_OR_OBJECT, "auto (the GPU if there is one), cpu, cuda, cuda:1, ...")
    dtype: Any = _option("auto", _NAME_OR_OBJECT, "auto, float32, bfloat16 or float16")
    revision: str | None = _option(None, _PATH, "a branch, tag or commit on the hub")
    quantize: str | None = _option(None, _choice("int8"), "quantise the layers' weights as they load")
    adapter: str | None = _option(None, _PATH, "a PEFT LoRA folder or hub name, merged as the weights load")
    tokenizer: str | None = _option(None, _PATH, "a folder or hub name to take the tokenizer from")
    family: str | None = _option(None, _NAME_OR_OBJECT, "the model family, where neither config nor name tells it")
    chat_template: str | None = _option(None, _PATH, "a Jinja file, or chatml, in place of the model's chat template")


@functools.cache
def options_of(*groups: type) -> dict[str, Option]:
    """The options of these classes, by name."""
    fields = [field for group in groups for field in dataclasses.fields(group)]
    return {field.name: Option(field.name, field.default, **field.metadata) for field in fields}


def split(keywords: Mapping[str, Any], *groups: type) -> list[dict[str, Any]]:
    """Sorts keywords into one dict for each class, and refuses one that belongs to none."""
    for name in keywords:
        if name not in options_of(*groups):
            raise UnknownOption(*unknown("option", name, options_of(*groups)).args)
    return [{name: value for name, value in keywords.items() if name in options_of(group)} for group in groups]


def with_defaults(stored: Mapping[str, Any], *groups: type) -> dict[str, Any]:
    """Every storable option of these classes in JSON's types, from `stored` or else at its default.

    Compare configs in this form, so that one written before an option existed equals one that leaves it alone.
    """
    storable = [option for option in options_of(*groups).values() if option.kind.type is not None]
    values = {option.name: option.check(stored.get(option.name, option.default)) for option in storable}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
