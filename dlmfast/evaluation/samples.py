"""One line of samples.jsonl: a question's traces, graded and put to the vote."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import metrics
from .plan import Plan
from .schema import FORMAT_VERSION
from .tasks.base import Question, Verdict

TOP_VOTES = 5


@dataclass(frozen=True)
class Trace:
    """One decoded answer to a question."""

    text: str
    confidence: np.ndarray  # never empty
    stopped: str | None  # why positions were left undecoded: "end" (an end token) or "confidence" (DeepConf)
    cut_off: bool  # whether it reached gen_length with no end token and no stop string
    budget: int
    positions: int  # committed
    tokens: int  # before the first end token
    steps: int
    forwards: int
    seconds: float
    tflops: float | None
    tflops_2n: float | None
    backend: str


def build_sample(
    plan: Plan,
    index: int,
    question: Question,
    traces: Sequence[Trace],
    origin: dict[str, Any],
    error: dict[str, str] | None = None,
) -> dict[str, Any]:
    """A question that could not be asked has no traces, and an `error`."""
    counts = _counts(traces)
    results = {**counts, **metrics.rates(counts), **_confidence(traces), **origin}
    results["backend"] = traces[0].backend if traces else None
    lines = [
        {"trace_id": number, "text": trace.text, "num_tokens": trace.tokens, **_confidence([trace])}
        | {"stopped": trace.stopped, "cut_off": trace.cut_off}
        for number, trace in enumerate(traces)
    ]
    sample = {
        "format_version": FORMAT_VERSION,
        "index": index,
        "question": question.text,
        "gold_answer": question.gold,
        **dict.fromkeys(("generated_answer", "correct", "text", "error")),
        "all_traces": lines,
        "metadata": {"strategy": plan.strategy.name, "config": plan.config, "results": results},
    }
    _grade(plan, question, sample, [trace.confidence for trace in traces])
    sample["error"] = error or sample["error"]
    return sample


def regraded(plan: Plan, stored: dict[str, Any]) -> dict[str, Any] | None:
    """A sample that an earlier version of the grader judged, as today's does. None if nothing changes."""
    if stored["metadata"]["config"]["grader_version"] == plan.task.grader_version or not stored["all_traces"]:
        return None
    sample = copy.deepcopy(stored)
    # A trace of one token has that token's confidence as its weight, by any of DeepConf's scores.
    weights = [np.array([line["weight"]]) for line in sample["all_traces"]]
    _grade(plan, plan.questions[sample["index"]], sample, weights)
    if all(sample[key] == stored.get(key) for key in ("generated_answer", "correct", "error")):
        return None
    sample["metadata"]["config"]["grader_version"] = plan.task.grader_version
    return sample


def _grade(plan: Plan, question: Question, sample: dict[str, Any], confidences: Sequence[np.ndarray]) -> None:
    """Judges each trace of the sample, takes the vote, and writes the outcome into the sample."""
    lines = sample["all_traces"]
    # A trace that DeepConf stopped still holds masks, so it has no answer.
    verdicts = [
        Verdict(None, False) if line["stopped"] == "confidence" else plan.task.judge(question, line["text"])
        for line in lines
    ]
    answers = [verdict.answer for verdict in verdicts]
    vote = plan.strategy.vote(answers, confidences, plan.task.same)
    chosen = vote.tally[0][0] if vote.tally else [0]
    # If no trace voted, the first one stands for the question, unless DeepConf filtered out its answer.
    final = verdicts[chosen[0]] if lines and (vote.tally or answers[0] is None) else Verdict(None, False)
    for number, (line, verdict) in enumerate(zip(lines, verdicts, strict=True)):
        line.update(answer=verdict.answer, correct=verdict.correct, failure=verdict.failure, error=verdict.error)
        line.update(selected=number in chosen, voted=vote.voted[number], weight=round(vote.scores[number], 6))
    total = sum(weight for _, weight in vote.tally)
    sample["metadata"]["results"].update(
        unique_answers=len(vote.tally),
        top_votes=[
            {"answer": answers[voters[0]], "votes": len(voters), "weight": round(weight, 6)}
            for voters, weight in vote.tally[:TOP_VOTES]
        ],
        consensus_strength=round(vote.tally[0][1] / total, 6) if total else 0.0,
        scores=final.scores,
    )
    sample.update(generated_answer=final.answer, correct=final.correct, text=lines[chosen[0]]["text"] if lines else "")
    sample["error"] = next((verdict.error for verdict in verdicts if verdict.error), None)


def _counts(traces: Sequence[Trace]) -> dict[str, Any]:
    counts: dict[str, Any] = {"traces": len(traces)}
    for name in (*metrics.SUMMED, *metrics.FLOPS):
        values = [getattr(trace, name) for trace in traces]
        counts[name] = None if None in values else sum(values)
    counts["early_stops"] = sum(trace.stopped is not None for trace in traces)
    counts["confidence_stops"] = sum(trace.stopped == "confidence" for trace in traces)
    return counts


def _confidence(traces: Sequence[Trace]) -> dict[str, float | None]:
    values = [value for trace in traces for value in trace.confidence.tolist()]
    figures = (min(values), sum(values) / len(values), max(values)) if values else ()
    return dict.fromkeys(names := ("min_conf", "mean_conf", "max_conf")) | {
        name: round(figure, 6) for name, figure in zip(names, figures, strict=False)
    }
