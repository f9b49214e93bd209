"""Finds the Python program in a model's text."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings
from collections.abc import Collection

# Markdown fences, and the tags that models put round code. Backticks next to a quote are in a string literal.
_FENCE = re.compile(
    r"""(?im)(?<!["'`])`{3,}(?!["'`])(?:[ \t]*(?:python3?|py)\b[ \t]*|[\w+-]+(?=[ \t]*\r?$))?"""
    r"|^[ \t]*~{3,}\w*[ \t]*\r?$|^[ \t]*(?:</?(?:answer|code)>|\[/?PYTHON\]|\[BEGIN\])|</(?:answer|code)>[ \t]*\r?$"
)
_DEFINITION = re.compile(r"(?m)^(?:(?:async )?def \w+ ?\(|class \w+ ?[(:]|import \w|from [\w.]+ import |@\w)")
_CODE_START = re.compile(rf"{_DEFINITION.pattern}|^\w+ = ")
_MOST_REMARKS = 5  # between the parts of a program that has no fences
_MOST_BLOCKS = 100


def find_program(text: str, names: Collection[str], signature: str = "") -> str:
    """The last code block that defines one of `names`, with the imports and helpers that it takes from other blocks.

    If no block defines one, the code may be a function's body that continues `signature`.
    """
    # Each piece between two fences is tried, so that a missing fence does not turn code and prose around.
    pieces = _FENCE.split(text.partition("[DONE]")[0], maxsplit=_MOST_BLOCKS)
    pieces = [piece for piece in pieces if piece.strip()]
    blocks = [_code_in(piece) for piece in pieces]
    if defining := [block for block in blocks if defines(block, names)]:
        main = ([block for block in defining if not _is_outline(block, names)] or defining)[-1]
        code = _without_demonstration(main)
        future = re.findall(r"(?m)^from __future__ import [\w, ]+", code)  # it must stay the first statement
        return "\n".join([*future, *_support(main, blocks, names), re.sub(r"(?m)^from __future__ .*", "", code)])

    for piece in pieces if signature else ():
        # The first line decides, since helpers may follow the body at the margin.
        body = piece if piece.lstrip("\r\n")[0].isspace() else textwrap.indent(piece, "    ")
        whole = _without_trailing_prose(signature + body)
        if re.search(r"\b(?:return|yield|raise)\b", body := whole[len(signature) :]):
            return "\n".join([body, *_support(whole, blocks, ())])
    # Nothing here can pass. The likeliest piece is run all the same, so that its error is reported.
    return next((piece for piece in pieces if _CODE_START.search(piece)), pieces[0] if pieces else "")


def parse(code: str) -> ast.Module | None:
    try:
        return _parse(code)
    except SyntaxError:
        return None


def defines(code: str, names: Collection[str]) -> bool:
    """Whether valid code defines a function or a class of one of these names."""
    for statement in getattr(parse(code), "body", ()):
        is_lambda = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Lambda)
        if (is_lambda or hasattr(statement, "name")) and not _bound(statement).isdisjoint(names):
            return True
    return False


def _parse(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes such as "\d", which the data sets have
            return ast.parse(code)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None


def _code_in(piece: str) -> str:
    """The valid code in a piece of text that may have prose before and after it; "" if there is none."""
    if parse(piece) or parse(piece := textwrap.dedent(piece)):
        return piece
    code, start = "", _CODE_START.search(piece)
    for _ in range(_MOST_REMARKS):
        if start is None:
            break
        code += (valid := _without_trailing_prose(piece[start.start() :]))
        start = _DEFINITION.search(piece, start.start() + len(valid) + 1)
    return code if parse(code) else ""


def _is_outline(code: str, names: Collection[str]) -> bool:
    """Whether the functions of these names have only a docstring, `...` or `pass` for a body."""
    bodies = [getattr(each, "body", [each]) for each in _parse(code).body if not _bound(each).isdisjoint(names)]
    return all(isinstance(statement, ast.Pass | ast.Expr) for body in bodies for statement in body)


def _without_demonstration(code: str) -> str:
    """Drops a program's own prints, prompts and assertions, and stray words. Only the task's tests judge it."""

    def demonstrates(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Expr | ast.Assign):
            is_word = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name)
            return is_word or not _free(statement).isdisjoint(("print", "input"))
        return isinstance(statement, ast.Assert)

    statements = _parse(code).body
    kept = [statement for statement in statements if not demonstrates(statement)]
    return code if len(kept) == len(statements) else "\n".join(map(ast.unparse, kept))


def _without_trailing_prose(code: str) -> str:
    """Drops the top-level statement with the first syntax error, and all after it. A function is never shortened."""
    for _ in range(_MOST_BLOCKS):
        try:
            _parse(code)
            return code
        except SyntaxError as error:
            lines = code.split("\n")[: error.lineno or 0]
            margin = [number for number, line in enumerate(lines) if re.match(r"[^\s#]", line)]
            code = "".join(f"{line}\n" for line in lines[: max(margin, default=0)])
    return ""


def _support(main: str, blocks: list[str], names: Collection[str]) -> list[str]:
    """The statements of other blocks that `main` or the tests need. Demonstrations and drafts are left out."""
    others = [statement for block in blocks if block != main for statement in _parse(block).body]
    statements = _parse(main).body
    known = {name for statement in statements for name in _bound(statement)}
    needed, taken = {*names, "*"}.union(*map(_free, statements)) - known, set()
    while needed:
        known.add(name := needed.pop())
        if places := [place for place, statement in enumerate(others) if name in _bound(statement)]:
            taken |= set(places) if name == "*" else {places[-1]}
            needed |= _free(others[places[-1]]) - known
    return [ast.unparse(others[place]) for place in sorted(taken)]


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Try):  # an import that may fail
        return {name for each in statement.body if hasattr(each, "names") for name in _bound(each)}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return {statement.name} if hasattr(statement, "name") else set()


def _free(tree: ast.AST) -> set[str]:
    """The names that code reads and never sets."""
    nodes = list(ast.walk(tree))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return {node.id for node in nodes if isinstance(node, ast.Name)} - local
