"""The flags that several commands share, and what they stand for."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from .. import bundled
from ..options import DecodeParams, EngineConfig, LoadConfig, Option, options_of
from ..sampling import policies

POLICY_HELP = (
    f"NAME or NAME:key=value,... Built in: {', '.join(policies.BUILT_IN)}. Your own: module.Class. "
    "Default: dico for LLaDA and Dream"
)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=bundled.NAME, help="a folder, a name on the hub, or bundled (the default)")
    add_flags(group, LoadConfig)


def add_decoding_arguments(parser: argparse.ArgumentParser, skip: tuple[str, ...] = ()) -> argparse._ArgumentGroup:
    """All but --policy, whose form differs between commands; it belongs in the group returned."""
    group = parser.add_argument_group("decoding")
    add_flags(group, DecodeParams, EngineConfig, skip=("policy", *skip))
    # The commands choose a length that suits the task or the bundled model, unless the user gives one.
    parser.set_defaults(gen_length=None)
    return group


def add_flags(group: argparse._ActionsContainer, *classes: type, skip: tuple[str, ...] = ()) -> None:
    """One flag for each option of these classes, spelled as the keyword is."""
    for option in options_of(*classes).values():
        if option.kind.type is not None and option.name not in skip:
            shown = "" if option.default in (None, ()) else f" (default: {option.default})"
            flag = "--" + option.name.replace("_", "-")
            group.add_argument(flag, default=option.default, help=option.help + shown, **_parsing(option))


def given(arguments: argparse.Namespace, *classes: type) -> dict[str, Any]:
    """The checked keywords for those flags of these classes that are not at their default."""
    pairs = [(option, getattr(arguments, name, None)) for name, option in options_of(*classes).items()]
    return {option.name: option.check(value) for option, value in pairs if value not in (None, option.default)}


def _parsing(option: Option) -> dict[str, Any]:
    kind = option.kind
    if kind.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind.type is str:
        return {"choices": kind.choices or None}
    if kind.type is list:
        return {"action": _Ids, "nargs": "+", "metavar": "ID"}
    if kind.type is float:
        return {"type": float, "metavar": "X"}

    def integer(text: str) -> int | str:
        return text if text in kind.choices else int(text)

    return {"type": integer, "metavar": "N"}


class _Ids(argparse.Action):
    """Token ids, separated by spaces or commas. A repeated flag adds to the list."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        try:
            ids = [int(each) for each in " ".join(values).replace(",", " ").split()]
        except ValueError:
            raise argparse.ArgumentError(self, f"takes token ids, not {' '.join(values)!r}") from None
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *ids])


def is_bundled(arguments: argparse.Namespace) -> bool:
    return arguments.model == bundled.NAME


def quiet_transformers() -> None:
    """Keeps stderr for our own lines. A terminal still gets the hub's download bars."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()


def load_model(arguments: argparse.Namespace) -> tuple[Any, Any]:
    from ..loading.api import load

    quiet_transformers()
    return load(arguments.model, **given(arguments, LoadConfig))
