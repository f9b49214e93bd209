"""Reads the text, JSON, TOML and YAML files that users supply, and writes whole files.

Text is UTF-8, UTF-16 or UTF-32, with any line ending, plain or gzipped. A file that is damaged or past a limit raises
a ValueError of one line that names the file.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from .limits import MAX_NESTING, MAX_TEXT_LENGTH

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

StrPath = str | os.PathLike[str]

# Undecodable bytes are read as surrogates, so that the error can name their line.
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_DEEP_TOML_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{MAX_NESTING}}}""")


def read_text(path: StrPath, limit: int = MAX_TEXT_LENGTH) -> str:
    """A whole file of at most `limit` characters, with "\\n" for line endings and no byte order mark."""
    with open_binary(path) as stream:
        return join_lines(decode_lines(stream, str(path)), str(path), limit)


def read_json(path: StrPath, limit: int = MAX_TEXT_LENGTH) -> Any:
    return parse_json(read_text(path, limit), str(path))


def read_toml(path: StrPath) -> dict[str, Any]:
    return parse_toml(read_text(path), str(path))


def read_yaml(path: StrPath) -> Any:
    return parse_yaml(read_text(path), str(path))


@contextlib.contextmanager
def open_binary(path: StrPath) -> Iterator[Any]:
    """A file's bytes, decompressed if it is gzipped, as a stream that has `peek`."""
    with contextlib.ExitStack() as stack:
        try:
            stream = stack.enter_context(open(os.path.expanduser(path), "rb"))
        except OSError as error:
            raise type(error)(f"{path} cannot be read: {error.strerror}") from None
        try:
            yield stack.enter_context(gzip.open(stream)) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a damaged or truncated gzip file: {error}") from None


def decode_lines(stream: Any, name: str) -> Iterator[str]:
    """The lines of a binary stream that has `peek`. A line longer than MAX_TEXT_LENGTH comes in several pieces."""
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape")
    number = 1
    try:
        while line := text.readline(2 * MAX_TEXT_LENGTH):
            if _NOT_TEXT.search(line):
                raise ValueError(f"{name}, line {number}: this is not UTF-8 or UTF-16 text; save the file as UTF-8")
            number += line.endswith("\n")
            # Files that were joined with `cat` keep their byte order marks.
            yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"{name}, line {number} or later: the text is damaged ({error})") from None
    finally:
        # The stream is the caller's. Left attached, the wrapper would close it, with a ResourceWarning.
        if not stream.closed:
            text.detach()


def join_lines(lines: Iterable[str], name: str, limit: int) -> str:
    kept, length = [], 0
    for line in lines:
        kept.append(line)
        length += len(line)
        if length > limit:
            raise ValueError(f"{name} is longer than the limit of {limit:,} characters")
    return "".join(kept)


def parse_json(text: str | bytes, where: str, **options: Any) -> Any:
    """`where` names the text's source in an error, and `options` go to `json.loads`."""
    try:
        return check_nesting(json.loads(text, **options), where)
    except RecursionError:
        raise too_deep(where) from None
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in error.doc.rstrip() else ""
        raise ValueError(f"{where}{line}: not valid JSON ({error.msg})") from None
    except NestingError:
        raise
    except ValueError as error:
        raise ValueError(f"{where}: not valid JSON ({error})") from None


def parse_toml(text: str, where: str) -> dict[str, Any]:
    # tomllib takes quadratic time over a dotted key, so a deep one is refused before parsing.
    if _DEEP_TOML_KEY.search(text):
        raise too_deep(where)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        raise ValueError(f"{where} is not valid TOML: {error}") from None
    return check_nesting(document, where)


def parse_yaml(text: str, where: str) -> Any:
    try:
        loader = _YamlLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_yaml(root)
        return loader.construct_document(root)
    except (RecursionError, NestingError):
        raise too_deep(where) from None
    except yaml.MarkedYAMLError as error:
        line = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{where} is not valid YAML: {cause}{line}") from None
    # PyYAML lets the last three escape when a value does not fit its tag, as in `!!bool maybe`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise ValueError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from None


class NestingError(ValueError):
    """Lists and mappings are nested deeper than MAX_NESTING."""


def too_deep(where: str) -> NestingError:
    return NestingError(f"{where} is nested deeper than the limit of {MAX_NESTING} levels")


def check_nesting(value: Any, where: str) -> Any:
    """Returns `value`, a parsed document, unless its lists and dicts are nested too deeply."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # The largest level is usually the last, and this test of it runs no Python for each item.
        if {dict, list}.isdisjoint(map(type, level)):
            return value
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        level = list(itertools.chain.from_iterable(containers))
    raise too_deep(where)


class _YamlLoader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does. PyYAML follows YAML 1.1, which wants `1.0e-3`."""


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+$"), "-+.0123456789"
)


def _check_yaml(root: yaml.Node) -> None:
    """Walks the document with its aliases expanded, before PyYAML builds anything from it."""
    pending, size = [(root, 1)], 0
    while pending:
        node, depth = pending.pop()
        size += len(node.value)
        if size > MAX_TEXT_LENGTH:
            raise ValueError(f"its aliases expand past the limit of {MAX_TEXT_LENGTH:,} characters")
        if isinstance(node, yaml.ScalarNode):
            continue
        if depth > MAX_NESTING:
            raise NestingError
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            children = [child for pair in node.value for child in pair]
        pending += [(child, depth + 1) for child in children]


def _check_keys(mapping: yaml.MappingNode) -> None:
    # PyYAML would keep the later of two equal keys, and drop the earlier value in silence.
    seen = set()
    for key in [key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)]:
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        seen.add(key.value)


def write_whole(path: Path, chunks: Iterable[bytes]) -> None:
    """Leaves the old file or the new one, and never a part of either.

    A symlink stays, and its target is replaced. A pipe or a device cannot be replaced, so it is written to directly.
    """
    target = Path(os.path.realpath(path))
    if target.is_symlink() or (path.exists() and not target.is_file()):  # realpath leaves a loop of links unresolved
        with path.open("wb") as file:
            file.writelines(chunks)
        return
    draft = target.with_name(f".{target.name}.part")
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
