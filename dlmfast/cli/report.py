"""`dlmfast report`."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import warnings
from pathlib import Path

from ..utils.text import printable

NAMED = 6  # damaged folders in the warning; the report lists all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="results of eval or sweep, at any depth")
    parser.add_argument("--out", metavar="DIR", help="for the report's files (default: report, in the first DIR)")
    parser.add_argument(
        "--baseline", metavar="POLICY", help="the policy for speed-ups and paired tests (default: topk)"
    )
    parser.add_argument(
        "--x-axis",
        metavar="FIGURE",
        default="tokens_per_forward",
        help="the speed in plots and Pareto fronts: tokens_per_forward (default), answer_tps, srr or tps",
    )
    parser.add_argument(
        "--rows",
        metavar="PATTERN",
        action="append",
        help="show only the rows with this policy or label, in which * is any text; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation import extras
    from ..evaluation.folder import replace_file
    from ..evaluation.settings import policy_name
    from ..experiments import plots, render, report, stored
    from ..experiments.methods import baselines, matching, pool
    from ..utils.checks import one_of

    one_of("--x-axis", arguments.x_axis, report.SPEEDS)
    runs, problems = stored.collect(arguments.folders)
    policy = policy_name(arguments.baseline or "topk")
    if arguments.baseline and runs:
        one_of("baseline", policy, dict.fromkeys(each.policy for each in runs))
    methods = pool(runs)
    compared = baselines(methods, policy)
    if arguments.rows:
        methods = matching(methods, arguments.rows)
    parts = report.build(methods, compared, problems, arguments.x_axis)
    wanted = {place: part for place, part in enumerate(parts) if isinstance(part, report.Plot)}
    if wanted and importlib.util.find_spec("matplotlib") is None:
        warnings.warn(f"the report has no plots: {extras.missing('drawing', 'matplotlib', 'eval')}", stacklevel=1)
        wanted = {}
    names = {place: f"plot-{number}" for number, place in enumerate(wanted, 1)}
    images = {place: plots.draw(plot) for place, plot in wanted.items()}
    documents = {
        "report.md": render.markdown(parts, names),
        "report.tex": render.latex(parts, names),
        "report.html": render.page(parts, {place: each["png"] for place, each in images.items()}),
        "report.csv": render.spreadsheet(methods, compared),
    }
    files = {f"{names[place]}.{kind}": image for place in images for kind, image in images[place].items()}
    tables = render.latex_tables(parts).values()
    files |= {f"table-{number}.tex": table.encode() for number, table in enumerate(tables, 1)}
    print(render.markdown(parts, {}), end="")

    out = Path(arguments.out or Path(arguments.folders[0], "report")).expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"{out} cannot be made a folder ({error.strerror}); name another with --out") from None
    for name, content in (files | {name: text.encode() for name, text in documents.items()}).items():
        replace_file(out / name, [content])
    if problems:
        folders = list(dict.fromkeys(folder for folder, _ in problems))
        more = f" and {len(folders) - NAMED} more" if len(folders) > NAMED else ""
        warnings.warn(f"not whole: {', '.join(folders[:NAMED])}{more}", stacklevel=1)
    written = [*documents, *["each table as table-N.tex"] * bool(tables)]
    drawn = f", and each plot as {', '.join(plots.FORMATS)}," if images else ""
    print(printable(f"wrote {', '.join(written)}{drawn} to {out}"), file=sys.stderr)
    return 0
