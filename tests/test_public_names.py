"""What is public keeps working in every later release, so data/public_names.txt lists it, and only ever grows."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dlmfast
from dlmfast import cli
from dlmfast.sampling import policies

LIST = Path(__file__).parent / "data" / "public_names.txt"


def read_list():
    """By subject, the words of all its lines."""
    listed = {}
    for line in LIST.read_text().splitlines():
        if line.strip() and not line.startswith("#"):
            subject, _, words = line.partition(":")
            listed.setdefault(subject, []).extend(words.split())
    return listed


LISTED = read_list()


def parameters(function):
    """The names that may be given by position, in order; then "*", and those that are keywords only."""
    if getattr(function, "_is_protocol", False):  # its constructor is Python's
        return []
    named = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    ordered = [each.name for each in named if each.kind <= each.POSITIONAL_OR_KEYWORD]
    keywords = [each.name for each in named if each.kind == each.KEYWORD_ONLY]
    keywords += ["..." for each in named if each.kind == each.VAR_KEYWORD]
    return [*ordered, "*", *keywords] if keywords else ordered


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("dlmfast")]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return sorted({name for name in [*fields, *(name for base in ours for name in vars(base))] if name[0] != "_"})


def attributes(kind):
    """Those that a class's code uses on `self`. They are public only if they are listed."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("dlmfast")]
    return re.findall(r"self\.(\w+)", "".join(map(inspect.getsource, ours)))


def flags(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"dlmfast.cli.{cli.COMMANDS[command][0]}").add_arguments(parser)
    return [flag for action in parser._actions for flag in action.option_strings]


def offered(subject):
    """The words that a subject has today, and the further subjects that they make public."""
    kind, _, name = subject.partition(" ")
    if subject == "commands":
        return list(cli.COMMANDS), [f"command {each}" for each in cli.COMMANDS]
    if subject == "policies":
        return list(policies.BUILT_IN), [f"policy {each}" for each in policies.BUILT_IN]
    if kind == "command":
        return flags(name), []
    if kind == "policy":
        return list(policies.defaults(name)), []
    value = pkgutil.resolve_name(name)
    if kind == "call":
        return parameters(value), []
    if kind == "names":
        return list(value.__all__), []
    if kind == "fields":
        return [field.name for field in dataclasses.fields(value)], []
    names, further = value.__all__ if kind == "module" else members(value), []
    for each in [each for each in names if f"({each})" not in LISTED.get(subject, ())]:
        member = getattr(value, each) if kind == "module" else getattr(value, each, None)
        if inspect.ismodule(member):
            further.append(f"module {name}.{each}")
        elif inspect.isclass(member):
            further += [f"class {name}.{each}", f"call {name}.{each}"]
        elif inspect.isroutine(member):
            further.append(f"call {name}.{each}")
    return list(names), further


@pytest.mark.parametrize("subject", LISTED)
def test_the_list_is_what_is_public(subject):
    kind, _, name = subject.partition(" ")
    listed, (words, further) = [word for word in LISTED[subject] if word[0] != "("], offered(subject)
    words = [word for word in words if f"({word})" not in LISTED[subject]]
    present = [*words, *(attributes(pkgutil.resolve_name(name)) if kind == "class" else ())]
    assert not (gone := [word for word in listed if word not in present]), f"{subject} has lost {gone}"
    if kind == "call":
        ordered = [*listed, "*"][: [*listed, "*"].index("*")]
        assert words[: len(ordered)] == ordered, f"the positional parameters of {name} have moved"

    lines = [f"{subject}: {' '.join(new)}"] if (new := [word for word in words if word not in listed]) else []
    lines += [f"{each}: {' '.join(offered(each)[0])}" for each in further if each not in LISTED]
    assert not lines, "\n".join([f"add to {LIST.name}, with internal names in parentheses:", *lines])


def test_the_released_import_paths_work_and_the_light_ones_stay_light():
    program = """
import contextlib, sys
import dlmfast.options
from dlmfast.cli import main
for command in ([], ["eval"], ["sweep"], ["report"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {"pydantic", "torch"} & set(sys.modules)
import dlmfast.policies.dico
from dlmfast.policies.dico import Dico
assert Dico is dlmfast.policies.Dico
"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


def test_the_version_is_not_that_of_an_earlier_release(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"dlmfast {dlmfast.__version__}\n"
    assert tuple(map(int, dlmfast.__version__.split(".")[:2])) >= (0, 3)
