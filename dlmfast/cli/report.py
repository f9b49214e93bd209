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
        "--baseline", metavar="POLICY", help="what the paired tests compare each policy with (default: topk)"
    )


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation import extras
    from ..evaluation.folder import replace_file
    from ..evaluation.settings import policy_name
    from ..experiments import plots, render, report, stored
    from ..utils.checks import one_of

    results, problems = stored.collect(arguments.folders)
    baseline = policy_name(arguments.baseline or "topk")
    if arguments.baseline and results:
        one_of("baseline", baseline, dict.fromkeys(result.policy for result in results))
    blocks = report.build(results, problems, baseline)
    wanted = [(place, block) for place, block in enumerate(blocks) if isinstance(block, report.Plot)]
    if wanted and importlib.util.find_spec("matplotlib") is None:
        warnings.warn(f"the report has no plots: {extras.missing('drawing', 'matplotlib', 'eval')}", stacklevel=1)
        wanted = []
    images = {place: (f"plot-{number}.png", plots.draw(plot)) for number, (place, plot) in enumerate(wanted, 1)}
    documents = {
        "report.md": render.markdown(blocks, images),
        "report.tex": render.latex(blocks, images),
        "report.html": render.page(blocks, images),
        "report.csv": render.spreadsheet(results),
    }
    print(render.markdown(blocks, {}), end="")

    out = Path(arguments.out or Path(arguments.folders[0], "report")).expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"{out} cannot be made a folder ({error.strerror}); name another with --out") from None
    for name, content in [*images.values(), *((name, text.encode()) for name, text in documents.items())]:
        replace_file(out / name, [content])
    if problems:
        folders = list(dict.fromkeys(folder for folder, _ in problems))
        more = f" and {len(folders) - NAMED} more" if len(folders) > NAMED else ""
        warnings.warn(f"not whole: {', '.join(folders[:NAMED])}{more}", stacklevel=1)
    print(printable(f"wrote {', '.join(documents)} to {out}"), file=sys.stderr)
    return 0
