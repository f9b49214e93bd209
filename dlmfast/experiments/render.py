"""A report as Markdown, LaTeX, HTML and CSV. Whatever a name holds, it stays text in each of them."""

from __future__ import annotations

import base64
import csv
import io
import itertools
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from tabulate import tabulate

from ..utils.text import printable
from . import analysis
from .methods import Method
from .report import Baselines, Heading, Part, Table
from .stored import FIGURES, StoredRun

PlotNames = Mapping[int, str]  # by a plot's place among the parts: its files' name, without a suffix

_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # After a row's \\, a bracket or a star would be read as its argument.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,float,graphicx}
\floatplacement{table}{H}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\begin{document}"""


def markdown(parts: Sequence[Part], plots: PlotNames) -> str:
    def text(value: str) -> str:
        # An underscore inside a word is not emphasis, and escaping it would spoil the text in a terminal.
        return re.sub(r"[\\`*\[\]|&$~#]|<(?![\d ])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _line(value))

    written = []
    for place, part in enumerate(parts):
        if isinstance(part, Heading):
            written.append(f"{'#' * part.level} {text(part.text)}")
        elif isinstance(part, Table):
            # Markdown has no cell that spans columns, so a group's name goes before its first heading.
            header = list(part.header)
            for number, (name, span) in enumerate(part.groups):
                at = part.text_columns + number * span
                header[at] = f"{name} {header[at]}"
            sides = ["left" if at < part.text_columns else "right" for at in range(len(header))]
            cells = [list(map(text, row)) for row in (header, *part.rows)]
            table = tabulate(cells, "firstrow", "pipe", colalign=sides, disable_numparse=True)
            written += filter(None, [f"### {text(part.title)}", table, text(part.note)])
        elif isinstance(part, str):
            written.append(text(part))
        elif place in plots:
            written.append(f"![{text(part.title)}]({plots[place]}.png)")
    return "\n\n".join(written) + "\n"


def latex(parts: Sequence[Part], plots: PlotNames) -> str:
    """A whole document, with the `latex_tables` in it."""
    written, tables = [_PREAMBLE], latex_tables(parts)
    for place, part in enumerate(parts):
        if isinstance(part, Heading):
            written.append(f"\\{'sub' * (part.level - 1)}section*{{{_latex(part.text)}}}")
        elif place in tables:
            written.append(tables[place].rstrip())
        elif isinstance(part, Table):
            written += [f"\\subsection*{{{_latex(part.title)}}}", *(": ".join(map(_latex, row)) for row in part.rows)]
        elif isinstance(part, str):
            written.append(_latex(part))
        elif place in plots:
            written.append(f"\\includegraphics[width=\\linewidth]{{{plots[place]}.pdf}}")
    return "\n\n".join([*written, "\\end{document}\n"])


def latex_tables(parts: Sequence[Part]) -> dict[int, str]:
    """By its place among the parts, each table of figures as a fragment for a paper.

    A table without figures holds sentences, which a tabular would not wrap.
    """
    tables = {at: part for at, part in enumerate(parts) if isinstance(part, Table) and part.header[part.text_columns :]}
    return {place: _latex_table(table, number) for number, (place, table) in enumerate(tables.items(), 1)}


def _latex_table(table: Table, number: int) -> str:
    def row(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    def figure(cell: str) -> str:
        return re.sub(r"(?<![\d-])-(?=\d)", "$-$", re.sub(r"(?<=\d)-(?=\d)", "--", _latex(cell)))

    first, head = table.text_columns, []
    if table.groups:
        # A group's name wraps, so that it does not widen its columns.
        box = r"\multicolumn{%d}{c}{\begin{tabular}[b]{@{}c@{}}%s\end{tabular}}"
        names = [box % (span, r"\\".join(map(_latex, textwrap.wrap(name, 32)))) for name, span in table.groups]
        edges = itertools.pairwise(itertools.accumulate((span for _, span in table.groups), initial=first))
        head = [row([""] * first + names), " ".join(rf"\cmidrule(lr){{{left + 1}-{right}}}" for left, right in edges)]
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(f'{table.title} ({table.setup}). {table.note}')}}}",
        rf"\label{{tab:dlmfast-{number}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{('l' * first).ljust(len(table.header), 'r')}}}",
        r"\toprule",
        *head,
        row(map(_latex, table.header)),
        r"\midrule",
        *(row([*map(_latex, cells[:first]), *map(figure, cells[first:])]) for cells in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    # pdflatex stops at a character that its fonts lack, so those are written as escapes.
    spelled = re.sub(r"[^\x00-\x7f±]", lambda found: ascii(found[0])[1:-1], _line(text))
    return "".join(_LATEX.get(char, char) for char in spelled)


def page(parts: Sequence[Part], pngs: Mapping[int, bytes]) -> str:
    """One HTML file, with the plots inside it."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["line"] = _line
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return template.render(parts=parts, pngs={place: base64.b64encode(png).decode() for place, png in pngs.items()})


def spreadsheet(methods: Sequence[Method], baselines: Baselines) -> str:
    """A row for each run, unrounded."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    rows = [_fields(run, baselines[method]) for method in methods for run in method.runs]
    writer.writerows([list(row) for row in rows[:1]])
    for row in rows:
        # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
        writer.writerow([re.sub(r"^(?=[=+\-@])", "'", _line(v)) if isinstance(v, str) else v for v in row.values()])
    return file.getvalue()


def _fields(run: StoredRun, baseline: Method | None) -> dict[str, Any]:
    """New columns go at the end, since users' scripts may read them by position."""
    setup, questions, quote, alone = run.setup, run.questions, analysis.quoted(run) or {}, Method([run])
    test = alone.against(baseline) if baseline is not None and run not in baseline.runs else None
    options = run.options | ({"seed": str(run.seed)} if run.seed else {})
    return {
        "model": setup.model,
        "task": questions.task,
        "policy": run.policy,
        "options": " ".join(f"{key}={value}" for key, value in options.items()),
        "gen_length": run.lengths[0],
        "block_length": run.lengths[1],
        "accuracy": run.figures["accuracy"],
        "accuracy_low": run.interval[0],
        "accuracy_high": run.interval[1],
        **{name: run.figures[name] for name in FIGURES if name != "positions_per_step"},
        **{f"quoted_{name}": quote.get(name) for name in ("accuracy", "srr", "tps")},
        "questions": questions.count,
        "errors": run.figures["errors"],
        "shots": questions.shots,
        **{name: getattr(setup, name) for name in ("protocol", "precision", "batch_size", "hardware")},
        "ablations": " ".join(filter(None, run.ablations)),
        "folder": run.folder,
        "seed": run.seed,
        **{name: run.figures[name] for name in ("positions_per_step", "cut_off")},
        "speed_up": alone.ratio("answer_tps", baseline),
        "speed_up_per_pass": alone.ratio("tokens_per_forward", baseline),
        "accuracy_difference": test and test.difference,
        "difference_low": test and test.interval[0],
        "difference_high": test and test.interval[1],
        "model_content": setup.content,
    }


def _line(text: str) -> str:
    return " ".join(printable(text).split())
