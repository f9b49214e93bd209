"""lm-evaluation-harness as a client of the server."""

import pytest
from server_support import PUZZLE, SOLVED, serving

lm_eval = pytest.importorskip("lm_eval")


def test_local_chat_completions_runs_a_task(monkeypatch):
    import datasets
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    rows = {"puzzle": [PUZZLE, PUZZLE[::-1], PUZZLE], "solution": [SOLVED, SOLVED[::-1], "a wrong key"]}
    task = {
        "task": "sudoku",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_dict(rows)),
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "Solve this Sudoku: {{puzzle}}",
        "doc_to_target": "{{solution}}",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 24},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    with serving() as running:
        url = f"http://127.0.0.1:{running.port}/v1/chat/completions"
        results = lm_eval.simple_evaluate(
            "local-chat-completions",
            {"model": "bundled", "base_url": url, "num_concurrent": 2, "max_retries": 1},
            tasks=[task],
            task_manager=TaskManager(include_defaults=False),
            apply_chat_template=True,
            bootstrap_iters=0,
        )
    assert results["results"]["sudoku"]["exact_match,none"] == pytest.approx(2 / 3)
