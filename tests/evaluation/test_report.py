import csv
import html.parser
import itertools
import json
import math
import re
import shutil
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.stats
from evaluation_support import cli, read_rows, refusal, write_rows
from markdown_it import MarkdownIt
from support import browse, needs_browser

from dlmfast.experiments import analysis, methods, plots, report, stored

# Written by the first release. Later releases must open it as it is.
STORED = Path(__file__).parent / "stored" / "format-1"


@pytest.fixture
def store(tmp_path):
    """Writes a finished run with these verdicts, and with changes to the stored one's summary."""
    (original,) = STORED.glob("sudoku_bundled_topk_*")

    def store(name, policy, verdicts, config=None, **changes):
        summary, sample = json.loads((original / "summary.json").read_text()), read_rows(original / "samples.jsonl")[0]
        accuracy = 100 * sum(verdicts) / len(verdicts)
        summary |= {"policy": policy, "questions": len(verdicts), "correct": sum(verdicts), "accuracy": accuracy}
        summary["config"] |= config or {}
        for key, value in changes.items():
            summary[key] = summary[key] | value if isinstance(value, dict) else value
        (folder := tmp_path / name).mkdir()
        (folder / "summary.json").write_text(json.dumps(summary))
        samples = [sample | {"index": index, "correct": bool(correct)} for index, correct in enumerate(verdicts)]
        write_rows(folder / "samples.jsonl", samples)
        return folder

    return store


def rows(markdown):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines() if line.startswith("|")]


def spreadsheet(folder):
    with (folder / "report.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_results_of_format_1_open(capsys, tmp_path):
    result = cli(capsys, "report", STORED, "--out", tmp_path)
    assert result.status == 0 and "Not whole" not in result.out and "Ablation: k" in result.out
    figures = [(row["policy"], float(row["srr"]), row["questions"]) for row in spreadsheet(tmp_path)]
    assert figures == [("topk", 1, "3"), ("topk:k=10", 10, "3")]
    assert (tmp_path / "plot-1.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "plot-1.pdf").read_bytes().startswith(b"%PDF") and "<svg" in (
        tmp_path / "plot-1.svg"
    ).read_text()
    assert "{plot-1.pdf}" in (tmp_path / "report.tex").read_text()
    assert "(plot-1.png)" in (tmp_path / "report.md").read_text()
    assert 'src="data:image/png' in (tmp_path / "report.html").read_text()
    samples = next(STORED.glob("*/samples.jsonl"))
    graded = cli(capsys, "grade", "--task", "sudoku", "--outputs", samples).out.splitlines()
    assert [json.loads(line)["correct"] for line in graded] == [sample["correct"] for sample in read_rows(samples)]


def test_noise_is_not_read_as_a_win(store, capsys, tmp_path):
    store("a", "topk", [1] * 20 + [0] * 20)
    store("b", "dico", [0] * 3 + [1] * 23 + [0] * 14)
    store("c", "factor", [1] * 32 + [0] * 8)
    store("d", "threshold", [0] * 40)
    store("e", "margin", [1] * 40, config={"data_digest": "other"})
    verdicts = {row[0]: row[-4:] for row in rows(cli(capsys, "report", tmp_path).out) if len(row) == 10}
    assert verdicts["dico"] == ["6", "3", "0.508", "no clear difference"]
    assert verdicts["factor"] == ["12", "0", "<0.001", "better"] and verdicts["threshold"][-1] == "worse"
    assert "margin" not in verdicts
    against_dico = rows(cli(capsys, "report", tmp_path, "--baseline", "dico:seeds=4").out)
    assert [row[0] for row in against_dico if row[-1] == "baseline"] == ["dico"]
    assert "did you mean 'dico'" in refusal(capsys, "report", tmp_path, "--baseline", "dicco")


@pytest.mark.parametrize(
    "change", [{"protocol": "paper"}, {"hardware": {"devices": ["A GPU"]}}, {"config": {"batch_size": 1}}]
)
def test_unlike_runs_are_not_mixed(change, store, capsys, tmp_path):
    store("a", "topk", [0] * 9)
    store("b", "dico", [1] * 9, **change)
    report = cli(capsys, "report", tmp_path).out
    assert "stand in 2 sections" in report and report.count("Tasks by policies") == 2 and "better" not in report


def test_a_repeated_run_gets_a_row_of_its_own(store, capsys, tmp_path):
    folders = [store(name, "topk", [1, 0]) for name in "ab"]
    names = {row[0] for row in rows(cli(capsys, "report", *folders, folders[0]).out.replace("\\", ""))}
    assert {f"topk ({folder})" for folder in folders} <= names


def table_with(markdown, heading):
    """The first table that has this heading, as a dict of rows by their first cell."""
    header, _, *body = next(found for part in markdown.split("\n\n") if (found := rows(part)) and heading in found[0])
    return {row[0]: dict(zip(header, row, strict=True)) for row in body}


def test_speed_up_and_the_paired_difference(store, capsys, tmp_path):
    store("a", "topk", [1] * 20 + [0] * 20, answer_tps=100, tokens_per_forward=0.5)
    store("b", "threshold:threshold=0.7", [0] * 3 + [1] * 23 + [0] * 14, answer_tps=250, tokens_per_forward=2)
    report = cli(capsys, "report", tmp_path).out
    assert rows(report.partition("Tasks by policies")[2])[0][1:] == [
        "sudoku (n=40) accuracy",
        "tokens/pass",
        "tokens/s",
    ]
    row = table_with(report, "speed-up")["threshold 0.7"]
    # Agresti and Min's interval for 6 won and 3 lost of 40: (3 ± 1.96 sqrt(10 - 9 / 42)) / 42.
    assert [row[key] for key in ("speed-up", "per pass", "difference", "95% CI")] == [
        "2.50x",
        "4.00x",
        "+7.5",
        "-7.5 to +21.7",
    ]
    assert [(row["speed_up"], row["accuracy_difference"]) for row in spreadsheet(tmp_path / "report")] == [
        ("1.0", ""),
        ("2.5", "7.5"),
    ]


@pytest.mark.parametrize("generated", [False, True])
def test_seeds_give_a_mean_and_a_spread(generated, store, capsys, tmp_path):
    for seed, right in enumerate((4, 6, 8)):
        config = {"seed": seed, "data_digest": f"set {seed}" if generated else "one set"}
        dataset = {"source": f"generated with seed {seed}" if generated else "rows.csv"}
        store(f"dico{seed}", "dico", [1] * right + [0] * (10 - right), config, dataset=dataset, answer_tps=10 * right)
        if generated or not seed:
            store(f"topk{seed}", "topk", [1] * 4 + [0] * 6, config, dataset=dataset)
    report = cli(capsys, "report", tmp_path).out
    figures, compared = table_with(report, "seeds")["dico"], table_with(report, "difference")["dico"]
    assert (figures["accuracy"], figures["tokens/s"], figures["seeds"]) == ("60.0 ± 20.0", "60.0 ± 20.0", "3")
    # A question that three seeds answered is one question, and not three.
    assert figures["n"] == ("30" if generated else "10") and f"over n={figures['n']} shared questions" in report
    assert ("(n=30 from 3 seeds)" if generated else "(n=10, each with 1 to 3 seeds)") in report
    assert (compared["difference"], compared["won"]) == ("+20.0", "6" if generated else "4")
    assert r"60.0 $\pm$ 20.0" in (tmp_path / "report" / "report.tex").read_text(encoding="ascii")


def test_the_paired_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    draws = rng.choice([1, -1, 0], (2000, 60), p=[0.12, 0.04, 0.84]).tolist()
    covered = [low <= 8 <= high for low, high in (analysis.paired(each).interval for each in draws)]
    assert 0.93 < np.mean(covered) < 0.98
    # Many small losses and a few whole wins cancel, although the losses far outnumber the wins.
    assert analysis.paired([-0.1] * 50 + [1] * 5).p == pytest.approx(1)


def test_the_papers_srr_has_a_column_of_its_own(store, capsys, tmp_path):
    paper = {"task": "gsm8k", "protocol": "paper", "model": {"name": "GSAI-ML/LLaDA-8B-Instruct"}}
    store("a", "dico", [1], {"gen_length": 256, "block_length": 128, "shots": 4}, srr=5, positions_per_step=4, **paper)
    report = cli(capsys, "report", tmp_path).out
    assert [row["positions/step"] for row in table_with(report, "positions/step").values()] == ["4.00", "3.74"]
    assert [row["SRR (padded)"] for row in table_with(report, "SRR (padded)").values()] == ["5.00"]


def test_a_policys_variants_make_an_ablation(store, capsys, tmp_path):
    for seeds in (10, 2, 1):
        store(f"s{seeds}", f"dico:seeds={seeds}", [1, seeds > 1])
    table = rows(cli(capsys, "report", tmp_path).out.partition("Ablation: the parameters of dico")[2])
    assert [row[:2] for row in table[:1] + table[2:5]] == [
        ["seeds", "accuracy"],
        ["1", "50.0"],
        ["2", "100.0"],
        ["10", "100.0"],
    ]


def test_published_figures_stand_only_beside_the_same_settings(store, capsys, tmp_path):
    paper = {"task": "gsm8k", "protocol": "paper", "model": {"name": "GSAI-ML/LLaDA-8B-Instruct"}}
    config = {"gen_length": 256, "block_length": 128, "shots": 4}
    store("a", "dico", [1], config, **paper)
    store("b", "dico", [1], config | {"cache": "dual"}, **paper)
    store("c", "dico", [1], config | {"shots": 0}, **paper)
    store("d", "dico", [1], config, **paper | {"protocol": "corrected"})
    store("e", "dico:seeds=5", [1], config, **paper)
    report = cli(capsys, "report", tmp_path).out
    assert [row[:4] for row in rows(report) if "quoted" in row[0]] == [["dico (quoted)", "75.21", "3.74", "25.63"]]
    assert "were not measured here" in report
    assert [row["quoted_accuracy"] for row in spreadsheet(tmp_path / "report")] == ["75.21", "", "", "", ""]


def test_what_is_not_whole_is_named(store, capsys, tmp_path):
    policies = ["topk", "dico", "factor", "margin", "threshold", "topk:k=2", "topk:k=3"]
    _, cut, torn, wrong, later, short, _ = [store(f"run{n}", policy, [1, 0, 1]) for n, policy in enumerate(policies)]
    config = json.loads((cut / "summary.json").read_text())["config"] | {"questions": 9}
    (cut / "summary.json").unlink()
    (cut / "run.json").write_text(json.dumps({"format_version": 1, "config": config}))
    (torn / "summary.json").write_text('{"format_version": 1, "ta')
    (wrong / "summary.json").write_text((wrong / "summary.json").read_text().replace('"tps":', '"tps": "x", "_":'))
    (later / "summary.json").write_text('{"format_version": 2}')
    (short / "samples.jsonl").write_bytes((short / "samples.jsonl").read_bytes()[:-5])
    index = {"format_version": 1, "runs": {"planned": {"ablations": {}, "error": None}}}
    (tmp_path / "sweep.json").write_text(json.dumps(index))
    result = cli(capsys, "report", tmp_path)
    problems = {Path(row[0]).name: row[1] for row in rows(result.out) if len(row) == 2}
    expected = {"run1": "3 of 9 questions", "run2": "not valid JSON", "run3": "tps is 'x'", "run4": "upgrade"}
    for name, cause in (expected | {"run5": "2 of 3 questions", "planned": "not started"}).items():
        assert cause in problems[name] and name in result.err
    assert [row["policy"] for row in spreadsheet(tmp_path / "report")] == ["topk", "topk:k=2", "topk:k=3"]


def test_a_folder_without_results_is_refused(capsys, tmp_path):
    assert "holds no results" in refusal(capsys, "report", tmp_path)
    assert "is not a folder" in refusal(capsys, "report", tmp_path / "absent")
    (tmp_path / "summary.json").write_text("[" * 2000)
    assert "summary.json is nested deeper" in refusal(capsys, "report", tmp_path)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_text_stays_text(store, capsys, tmp_path):
    name = r"=1+1 <script>x</script> | *a* _b_ [c](d) $\frac$ \input{e} 50% &amp; #1"
    store("a", name, [1], model={"name": "@m\x1b[2J\n é"})
    store("b", "topk", [1], model={"name": "@m\x1b[2J\n é"})
    assert "\x1b" not in cli(capsys, "report", tmp_path).out
    out = tmp_path / "report"
    markdown = MarkdownIt("commonmark").enable("table").render((out / "report.md").read_text(encoding="utf-8"))
    # The page's own script is its last element.
    for page in (Page(markdown), Page((out / "report.html").read_text(encoding="utf-8").rpartition("<script>")[0])):
        assert name in page.texts and not page.tags & {"script", "em", "a"}
    assert [spreadsheet(out)[0][key] for key in ("policy", "model")] == [f"'{name}", "'@m\\x1b[2J é"]
    latex = (out / "report.tex").read_text(encoding="ascii")
    assert r"\$\textbackslash{}frac\$ \textbackslash{}input\{e\} 50\% \&amp; \#1" in latex


def the_plot(folder):
    found = methods.pool(stored.collect([folder])[0])
    (plot,) = (part for part in report.build(found, methods.baselines(found, "topk"), []) if type(part) is report.Plot)
    return plot


def test_each_swept_parameter_is_a_line(store, tmp_path):
    grid = [f"margin:margin={margin},sure={sure}" for margin in (1, 2, 4) for sure in (0.5, 0.6)]
    star = ["dico", "dico:seeds=1", "dico:seeds=8", "dico:guidance=none"]
    for number, policy in enumerate([*grid, *star, "topk"]):
        store(f"{number:02}", policy, [1, 0])
    for name, config in {"a": {"temperature": 0.5}, "b": {"temperature": 1.0}, "c": {"cache": "dual"}}.items():
        store(name, "topk", [1, 0], config)
    assert {curve.name: list(curve.points.values()) for curve in the_plot(tmp_path).curves} == {
        "margin sure=0.5, by margin": ["1", "2", "4"],
        "margin sure=0.6, by margin": ["1", "2", "4"],
        "dico, by seeds": ["4", "1", "8"],
        "dico, by guidance": ["exponential", "none"],
        "topk, by temperature": ["default", "0.5", "1.0"],
        "topk, cache=dual": [""],
    }


def test_labels_never_collide(store, tmp_path):
    from matplotlib.text import Text

    names = ["topk:k=", "dico:seeds=", "factor:factor=", "entropy_bound:gamma=", "margin:margin=", "random:k="]
    rng = np.random.default_rng(0)
    for number, (name, value) in enumerate(itertools.product(names, (2, 30, 500, 7000))):
        speed = 9 + rng.random() if value > 2 else number / 2
        store(str(number), f"{name}{value}", [1] * 9 + [number % 3 > 0], tokens_per_forward=speed)
    figure = plots._figure(the_plot(tmp_path))
    figure.draw_without_rendering()
    (axes,) = figure.axes
    boxes = [Text.get_window_extent(text) for text in axes.texts if text.get_text()]
    assert len(boxes) == 24 and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    points = np.concatenate([axes.transData.transform(line.get_xydata()) for line in axes.lines[1:]])
    assert not any(box.count_contains(points) for box in boxes)
    assert all(axes.bbox.count_contains(box.get_points()) == 2 for box in boxes)


def test_the_x_axis_and_the_rows_can_be_chosen(store, capsys, tmp_path):
    store("a", "topk", [1, 1, 1], tokens_per_forward=1, answer_tps=10)
    store("b", "dico", [1, 1, 0], tokens_per_forward=4, answer_tps=20)
    store("c", "dico:seeds=8", [1, 1, 0], tokens_per_forward=3, answer_tps=30)
    store("d", "factor", [1, 0, 0], tokens_per_forward=2, answer_tps=15)

    def best(*flags):
        return list(table_with(cli(capsys, "report", tmp_path, *flags).out, "n"))

    assert best() == ["topk", "dico"] and best("--x-axis", "answer_tps") == ["topk", "dico seeds=8"]
    assert "answer tokens per second" in (tmp_path / "report" / "plot-1.svg").read_text()
    assert best("--rows", "* seeds=*", "--rows", "factor") == ["dico seeds=8"]
    assert [(row["policy"], row["speed_up"]) for row in spreadsheet(tmp_path / "report")] == [
        ("dico:seeds=8", "3.0"),
        ("factor", "1.5"),
    ]
    assert "did you mean 'factor'" in refusal(capsys, "report", tmp_path, "--rows", "facter")
    assert "did you mean 'answer_tps'" in refusal(capsys, "report", tmp_path, "--x-axis", "answer-tps")


def test_the_plot_comes_first_and_each_table_has_a_heading(capsys, tmp_path):
    cli(capsys, "report", STORED, "--out", tmp_path)
    blocks = (tmp_path / "report.md").read_text().split("\n\n")
    assert blocks[2].startswith("![") and blocks[3].startswith("### Best settings")
    titles = [before.removeprefix("### ") for before, block in itertools.pairwise(blocks) if block.startswith("|")]
    assert len(titles) == len(list(tmp_path.glob("table-*.tex"))) == 6
    for number, title in enumerate(titles, 1):
        fragment = (tmp_path / f"table-{number}.tex").read_text()
        assert f"\\caption{{{title} (bundled, " in fragment and fragment in (tmp_path / "report.tex").read_text()
        assert re.findall(r"\\(toprule|midrule|bottomrule|hline)", fragment) == ["toprule", "midrule", "bottomrule"]


def test_runs_of_different_graders_are_pointed_out(store, capsys, tmp_path):
    store("a", "topk", [1], {"grader_version": 2})
    store("b", "dico", [1], {"grader_version": 3})
    assert "sudoku were judged by different versions" in cli(capsys, "report", tmp_path).out


# Clicks twice on each of two headings of the main table.
SORTING = """
const main = [...document.querySelectorAll("h3")].find(h => h.textContent.startsWith("Tasks")).nextElementSibling;
const orders = [0, 0, 3, 3].map(column => {
  main.querySelectorAll("button")[column].click();
  return [...main.querySelectorAll("tbody td.text")].map(cell => cell.textContent.split(" ")[0]);
});
const widths = [...document.querySelectorAll("table")].map(table => table.getBoundingClientRect().right);
document.body.textContent = JSON.stringify({ orders, widths });
"""


@needs_browser
def test_the_page_fits_and_sorts(store, capsys, tmp_path, monkeypatch):
    speeds = {"topk": 9, "entropy_bound:gamma=0.001": 10_000, "dico:seeds=8,guidance=linear": 80}
    for task, policy, seed in itertools.product("abcdefgh", speeds, (0, 1)):
        if (task, policy) != ("a", "topk"):
            name, speed = f"{task}{policy[0]}{seed}", speeds[policy] * (1 + seed)
            store(name, policy, [1, seed], {"seed": seed, "cache": "dual"}, task=task, answer_tps=speed)
    monkeypatch.setattr(plots, "draw", lambda plot: {"png": b""})
    cli(capsys, "report", tmp_path)
    seen = browse(tmp_path / "report" / "report.html", SORTING)
    by_name, by_speed = ["dico", "entropy_bound", "topk,"], ["entropy_bound", "dico", "topk,"]
    assert seen["orders"] == [by_name, by_name[::-1], by_speed, by_name] and 1000 < max(seen["widths"]) < 1280


def test_without_matplotlib_the_tables_remain(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    result = cli(capsys, "report", shutil.copytree(STORED, tmp_path / "runs"))
    assert "has no plots" in result.err and "'eval' extra" in result.err
    assert "AUP" in (tmp_path / "runs" / "report" / "report.html").read_text()


@hypothesis.given(st.integers(0, 3000), st.integers(1, 3000))
def test_mcnemar_is_the_binomial_test(won, lost):
    assert analysis.mcnemar(won, lost) == pytest.approx(scipy.stats.binomtest(won, won + lost).pvalue, abs=1e-9)


def test_holm_and_aup_by_hand():
    assert analysis.holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert analysis.mcnemar(0, 0) == 1
    expected = 1 * 80 + (3 - 1) * (80 * math.exp(-3 * 0.2) + 76 * math.exp(-3 * 0.24)) / 2
    assert analysis.aup([(3, 76), (9, 74), (1, 80)], best=100) == pytest.approx(expected)
    assert analysis.aup([(1, 0), (2, 0)], best=0) == 0


@hypothesis.given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_the_front_is_what_nothing_beats(points):
    beaten = {p for p in points for q in points if q != p and q[0] >= p[0] and q[1] >= p[1]}
    assert analysis.pareto(points) == sorted(set(points) - beaten)
