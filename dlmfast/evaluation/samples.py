"""One line of samples.jsonl: a question's traces, graded and put to the vote."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import metrics
from .folder import FORMAT_VERSION
from .plan import Plan
from .tasks.base import Question, Verdict

TOP_VOTES = 5


@dataclass(frozen=True)
class Trace:
    text: str
    confidence: np.ndarray  # never empty
    stopped: str | None  # why positions were left undecoded: "end" (an end token) or "confidence" (DeepConf)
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
    # A trace that was given up still holds masks, so it has no answer.
    verdicts = [
        Verdict(None, False) if trace.stopped == "confidence" else plan.task.judge(question, trace.text)
        for trace in traces
    ]
    answers = [verdict.answer for verdict in verdicts]
    vote = plan.strategy.vote(answers, [trace.confidence for trace in traces], plan.task.same)
    chosen = vote.tally[0][0] if vote.tally else [0]
    # With no vote at all, the first trace stands for the question, but an answer that was filtered out stays out.
    final = verdicts[chosen[0]] if traces and (vote.tally or answers[0] is None) else Verdict(None, False)
    lines = [
        {
            "trace_id": number,
            "text": trace.text,
            "num_tokens": trace.tokens,
            **_confidence([trace]),
            "answer": verdict.answer,
            "selected": number in chosen,
            "voted": vote.voted[number],
            "weight": round(vote.scores[number], 6),
            "correct": verdict.correct,
            "stopped": trace.stopped,
            "failure": verdict.failure,
            "error": verdict.error,
        }
        for number, (trace, verdict) in enumerate(zip(traces, verdicts, strict=True))
    ]
    counts = _counts(traces)
    weight = sum(weight for _, weight in vote.tally)
    results = {
        **counts,
        **metrics.rates(counts),
        **_confidence(traces),
        "unique_answers": len(vote.tally),
        "top_votes": [
            {"answer": answers[voters[0]], "votes": len(voters), "weight": round(weight, 6)}
            for voters, weight in vote.tally[:TOP_VOTES]
        ],
        "consensus_strength": round(vote.tally[0][1] / weight, 6) if weight else 0.0,
        "scores": final.scores,
        "backend": traces[0].backend if traces else None,
        **origin,
    }
    return {
        "format_version": FORMAT_VERSION,
        "index": index,
        "question": question.text,
        "gold_answer": question.gold,
        "generated_answer": final.answer,
        "correct": final.correct,
        "text": traces[chosen[0]].text if traces else "",
        "error": error or next((verdict.error for verdict in verdicts if verdict.error), None),
        "all_traces": lines,
        "metadata": {"strategy": plan.strategy.name, "config": plan.config, "results": results},
    }


def _counts(traces: Sequence[Trace]) -> dict[str, Any]:
    counts: dict[str, Any] = {"traces": len(traces)}
    for name in ("budget", "positions", "tokens", "steps", "forwards", "seconds", *metrics.FLOPS):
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
