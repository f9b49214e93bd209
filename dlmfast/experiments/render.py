"""A report as Markdown, LaTeX, HTML and CSV. Whatever a name holds, it stays text in each of them."""

from __future__ import annotations

import base64
import csv
import html
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..utils.text import printable
from . import analysis
from .report import Block, Heading, Plot, Table
from .stored import Result

Images = Mapping[int, tuple[str, bytes]]  # by a plot's place among the blocks: its file's name, and its PNG

_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's \\, a bracket or a star would be read as its argument.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{graphicx}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\newcommand{\fit}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
\begin{document}"""
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2026; background: #fff; margin: 2rem auto; padding: 0 1rem;
  max-width: 98rem; }
h2 { margin-top: 2.5rem; border-bottom: 2px solid; }
p { color: #4a5360; max-width: 60rem; }
div { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .5rem; text-align: right; white-space: nowrap; }
.text { text-align: left; white-space: normal; }
th { border-bottom: 1px solid #8a93a0; }
th[colspan] { text-align: center; border-left: .7rem solid #fff; }
tbody tr:nth-child(even) { background: #f3f5f8; }
img { max-width: 100%; width: 47rem; }
"""


def markdown(blocks: Sequence[Block], images: Images) -> str:
    def text(value: str) -> str:
        # An underscore inside a word is not emphasis, and escaping it would spoil the text in a terminal.
        return re.sub(r"[\\`*\[\]|&$~#]|<(?![\d ])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _line(value))

    parts = []
    for place, block in enumerate(blocks):
        if isinstance(block, Heading):
            parts.append(f"{'#' * block.level} {text(block.text)}")
        elif isinstance(block, Table):
            header = list(block.header)
            for number, (name, span) in enumerate(block.groups):
                at = block.text_columns + number * span
                header[at] = f"{name} {header[at]}"
            cells = [[text(cell) for cell in row] for row in (header, *block.rows)]
            widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
            cells.insert(1, ["-" * (w - 1) + ("-" if at < block.text_columns else ":") for at, w in enumerate(widths)])
            pads = [f"{'<' if at < block.text_columns else '>'}{width}" for at, width in enumerate(widths)]
            parts.append("\n".join(f"| {' | '.join(map(format, row, pads))} |" for row in cells))
        elif isinstance(block, str):
            parts.append(text(block))
        elif place in images:
            parts.append(f"![{text(block.title)}]({images[place][0]})")
    return "\n\n".join(parts) + "\n"


def latex(blocks: Sequence[Block], images: Images) -> str:
    """A whole document, from which each tabular can be lifted: they need no package."""

    def text(value: str) -> str:
        # pdflatex stops at a character that its fonts lack, so those are spelled out.
        spelled = re.sub(r"[^\x00-\x7f]", lambda found: ascii(found[0])[1:-1], _line(value))
        return "".join(_LATEX.get(char, char) for char in spelled)

    parts = [_PREAMBLE]
    for place, block in enumerate(blocks):
        if isinstance(block, Heading):
            parts.append(f"\\{'sub' * (block.level - 1)}section*{{{text(block.text)}}}")
        elif isinstance(block, Table) and block.text_columns == len(block.header):
            parts += [": ".join(map(text, row)) for row in block.rows]  # sentences, which a tabular would not wrap
        elif isinstance(block, Table):
            spans = [f"\\multicolumn{{{span}}}{{c}}{{{text(name)}}}" for name, span in block.groups]
            head = [[""] * block.text_columns + spans] * bool(spans) + [list(map(text, block.header))]
            body = [list(map(text, row)) for row in block.rows]
            lines = [f"\\fit{{\\begin{{tabular}}{{{('l' * block.text_columns).ljust(len(block.header), 'r')}}}"]
            for rows in (head, body):
                lines += ["\\hline", *(" & ".join(row) + " \\\\" for row in rows)]
            parts.append("\n".join([*lines, "\\hline", "\\end{tabular}}"]))
        elif isinstance(block, str):
            parts.append(text(block))
        elif place in images:
            parts.append(f"\\includegraphics[width=0.75\\linewidth]{{{images[place][0]}}}")
    return "\n\n".join([*parts, "\\end{document}\n"])


def page(blocks: Sequence[Block], images: Images) -> str:
    """One HTML file, with no script and nothing to fetch."""

    def text(value: str) -> str:
        return html.escape(_line(value))

    def row(tag: str, cells: list[str], text_columns: int) -> str:
        kinds = [' class="text"' if at < text_columns else "" for at in range(len(cells))]
        return f"<tr>{''.join(f'<{tag}{kind}>{text(c)}</{tag}>' for kind, c in zip(kinds, cells, strict=True))}</tr>"

    parts = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>dlmfast report</title>',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<style>{_STYLE}</style></head><body>",
    ]
    for place, block in enumerate(blocks):
        if isinstance(block, Heading):
            parts.append(f"<h{block.level}>{text(block.text)}</h{block.level}>")
        elif isinstance(block, Table):
            spans = "".join(f'<th colspan="{span}">{text(name)}</th>' for name, span in block.groups)
            parts += ["<div><table><thead>", f"<tr>{'<td></td>' * block.text_columns}{spans}</tr>" if spans else ""]
            parts += [row("th", block.header, block.text_columns), "</thead><tbody>"]
            parts += [*(row("td", cells, block.text_columns) for cells in block.rows), "</tbody></table></div>"]
        elif isinstance(block, Plot) and place in images:
            data = base64.b64encode(images[place][1]).decode()
            parts.append(f'<img alt="{text(block.title)}" src="data:image/png;base64,{data}">')
        elif isinstance(block, str):
            parts.append(f"<p>{text(block)}</p>")
    return "\n".join([*filter(None, parts), "</body></html>\n"])


def spreadsheet(results: Sequence[Result]) -> str:
    """A row for each whole run, unrounded."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    rows = [_fields(result) for result in results]
    writer.writerows([list(row) for row in rows[:1]])
    for row in rows:
        # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
        writer.writerow([re.sub(r"^(?=[=+\-@])", "'", _line(v)) if isinstance(v, str) else v for v in row.values()])
    return file.getvalue()


def _fields(result: Result) -> dict[str, Any]:
    setup, questions, quote = result.setup, result.questions, analysis.quoted(result) or {}
    return {
        "model": setup.model,
        "task": questions.task,
        "policy": result.policy,
        "options": " ".join(f"{key}={value}" for key, value in result.options.items()),
        "gen_length": result.lengths[0],
        "block_length": result.lengths[1],
        "accuracy": result.accuracy,
        "accuracy_low": result.interval[0],
        "accuracy_high": result.interval[1],
        **result.speeds,
        **{f"quoted_{name}": quote.get(name) for name in ("accuracy", "srr", "tps")},
        "questions": questions.count,
        "errors": result.errors,
        "shots": questions.shots,
        **{name: getattr(setup, name) for name in ("protocol", "precision", "batch_size", "hardware")},
        "ablations": " ".join(filter(None, result.ablations)),
        "folder": result.folder,
    }


def _line(text: str) -> str:
    return " ".join(printable(text).split())
