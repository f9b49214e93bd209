"""Every speed and memory target, and how its figure follows from the stored records."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]

BOUNDS = {">=": ("at least", operator.ge), "<=": ("at most", operator.le), "<": ("under", operator.lt)}
# The release that some targets are relative to.
RELEASE = "a9e35ba"


def select(records: list[Record], **facts: Any) -> list[Record]:
    return [record for record in records if all(record.get(name) == value for name, value in facts.items())]


@dataclass(frozen=True)
class Target:
    text: str
    facts: dict[str, Any]  # which record
    measure: Callable[[dict[str, float]], float]  # from its seconds, bytes, or other values
    bound: str | None = None  # one of BOUNDS; None for a figure that is only reported
    goal: float = 0
    unit: str = "x"
    limit: str = ""  # what limits the figure; shown when it misses

    def figure(self, records: list[Record]) -> float | None:
        found = select(records, **self.facts, tiny=None)
        if not found:
            return None
        try:
            return self.measure(found[-1].get("seconds") or found[-1].get("bytes") or found[-1]["values"])
        except KeyError:  # a rival that could not run
            return None

    def verdict(self, figure: float) -> str:
        if self.bound is None:
            return "ran"
        return "met" if BOUNDS[self.bound][1](figure, self.goal) else "missed"

    def show(self, figure: float) -> str:
        return f"{figure:,.0f}{self.unit}" if figure >= 100 else f"{figure:.3g}{self.unit}"

    def show_goal(self) -> str:
        return "runs" if self.bound is None else f"{BOUNDS[self.bound][0]} {self.show(self.goal)}"


def ratio(above: str, below: str, scale: float = 1) -> Callable[[dict[str, float]], float]:
    return lambda figures: scale * figures[above] / figures[below]


def value(name: str, scale: float = 1) -> Callable[[dict[str, float]], float]:
    return lambda figures: scale * figures[name]


def over_products(*paths: str) -> Callable[[dict[str, float]], float]:
    """Our time over that of the fastest of these paths."""

    def measure(seconds: dict[str, float]) -> float:
        prefixes = tuple(f"products alone: {path}" for path in paths)
        return seconds["dlmfast"] / min(time for name, time in seconds.items() if name.startswith(prefixes))

    return measure


def cpu(group: str, case: str | None, **facts: Any) -> dict[str, Any]:
    return {"device": "cpu", "group": group, "case": case, **facts}


def gpu(group: str, case: str, **facts: Any) -> dict[str, Any]:
    return {"device": "cuda", "group": group, "case": case, **facts}


FP32, BF16 = cpu("score", "headline", dtype="float32"), cpu("score", "headline", dtype="bfloat16")
AT_THE_CEILING = (
    "Memory bandwidth: see the plain read, which no kernel can beat. The ratio also moves with torch's own time, which "
    "is half as long again in a fresh process, where its softmax gets new pages for each call."
)
MKL = (
    "On Intel, MKL is faster with the weights packed once for each row count, which is several copies of them. "
    "The model keeps one, for oneDNN. Most of its other time is attention."
)
PATHS = {"with one copy of the weights": ("F.linear", "oneDNN"), "on any path": ("F.linear", "oneDNN", "MKL")}

BOTH_OPTIONS = "speed with `suffix_window=96` and `refresh_every=4`, over the plain dual cache"
SPEED_OVER_OTHER = ratio("other", "dlmfast")
SAME_PRODUCTS = (
    "Four fifths of the time is in oneDNN's fp32 products, and the upstream loop runs nearly the same ones: for mdlm "
    "every step needs the whole sequence, and for bd3lm it has a cache too. int8 shortens those products."
)
TARGETS = [
    Target(
        "`cpu` `score`, fp32: speed over eager torch", FP32, ratio("torch", "dlmfast"), ">=", 10, limit=AT_THE_CEILING
    ),
    Target("`cpu` `score`, bf16: speed over eager torch", BF16, ratio("torch", "dlmfast"), ">=", 10),
    Target(
        "`cpu` `score`, fp32: time over a plain read",
        FP32,
        ratio("dlmfast", "read"),
        "<=",
        1.5,
        limit="Arithmetic, where memory is as fast as on AMD's Zen: each vector of logits takes 13 instructions.",
    ),
    Target("`cpu` `score`, bf16: speed over `torch.compile`", BF16, ratio("torch.compile", "dlmfast"), ">=", 2.5),
    Target(
        "`cpu` `score`, fp32: two threads over one",
        cpu("threads", None),
        ratio("dlmfast", "dlmfast, two threads"),
        ">=",
        1.7,
    ),
    Target(
        "`cpu` DiCo `select`, block 256: share of that `score`",
        cpu("decision", "fresh", policy="dico"),
        ratio("dlmfast select alone", "dlmfast score alone", 100),
        "<=",
        2,
        "%",
    ),
    Target(
        "`cpu` sampled decision: time over a greedy one",
        cpu("decision", "fresh", policy="threshold", rows=256),
        ratio("dlmfast sampled", "dlmfast"),
        "<=",
        2.5,
    ),
    *(
        Target(
            f"CPU decode, {case}: time over its products alone, fastest {which}",
            cpu("decode", case),
            over_products(*paths),
            "<=",
            1.15 if case == "dual cache" and "MKL" not in paths else 1.25,
            limit=MKL if "MKL" in paths else "Most of the other time is attention.",
        )
        for which, paths in PATHS.items()
        for case in ("no cache", "dual cache")
    ),
    Target(
        "CPU decode, roberta-base: speed over the baseline",
        cpu("decode", "masked LM"),
        ratio("baseline", "dlmfast"),
        ">=",
        1.3,
        limit="The encoder is transformers' own, and is most of a pass.",
    ),
    Target("Memory for a step's logits and decision", cpu("memory", "logits"), value("dlmfast", 1e-6), "<=", 20, " MB"),
    Target("Peak memory with ten times the prompt", cpu("memory", "prompt"), ratio("long", "short"), "<=", 10),
    *(
        Target(
            f"CPU decode at LLaDA-8B's width: int8 over fp32, {label}",
            cpu("int8", "decode", vectors=vectors),
            ratio("fp32", f"int8, {target}"),
            ">=",
            goal,
            limit="Our product is about as fast as oneDNN's packed int8 one; the int8 table has both."
            if "vnni" in target
            else "Widened to 16 bits, an exact product takes two instructions where fp32 takes one on half the values.",
        )
        for label, vectors, target, goal in (
            ("AVX-512 with VNNI", "native", "avx512_vnni", 3.5),
            ("AVX-512 without VNNI", "native", "avx512", 1.6),
            ("AVX2", "avx2", "avx2", 1.6),
        )
    ),
    *(
        Target(
            f"CPU decode at LLaDA-8B's width: bf16 over fp32, {label}",
            cpu("int8", "decode", vectors=vectors),
            ratio("fp32", "bf16"),
            ">=",
            0.9,
        )
        for label, vectors in (("all instructions", "native"), ("AVX2", "avx2"))
    ),
    Target("CPU product of 512 tokens: bf16 over fp32", cpu("int8", "bf16 product"), ratio("fp32", "bf16"), ">=", 0.9),
    Target("KL from fp32 on SmolLM2-135M: int8 over Q8_0", cpu("int8", "kl"), ratio("int8", "Q8_0"), "<=", 1.5),
    Target(
        "Peak memory of LLaDA-8B's shapes, loaded from disk as int8",
        cpu("int8", "full size"),
        value("peak bytes", 1e-9),
        "<=",
        11,
        " GB",
    ),
    *(
        Target(
            f"Throughput of the {way} with 16 clients, as a share of `LLM`'s",
            cpu("server", "random model"),
            ratio("LLM", variant, 100),
            ">=",
            90,
            "%",
            limit="HTTP shares Python's interpreter lock with the engine, and the clients share the two cores.",
        )
        for way, variant in (("server", "server"), ("streaming server", "server, streaming"))
    ),
    Target(
        "Server memory after 10,000 requests, over that after 1,000",
        cpu("server", "memory"),
        ratio("last", "first"),
        "<=",
        1.02,
    ),
    Target(
        "Token rows computed for 8 samples of a 400-token prompt, 8 tokens each",
        cpu("prefix", "samples"),
        value("rows"),
        "<",
        900,
        "",
    ),
    Target(
        "Qwen3-0.6B's shape: time to first text after a new 4,000-token prefix, over that after a known one",
        cpu("prefix", "first text"),
        ratio("new prefix", "known prefix"),
        ">=",
        20,
    ),
    Target(
        "Peak memory with ten times a block-causal prompt",
        cpu("memory", "block-causal prompt"),
        ratio("long", "short"),
        "<=",
        10,
    ),
    *(
        Target(f"{text}: speed over `{RELEASE}`", cpu("release", case, beside=RELEASE), SPEED_OVER_OTHER, ">=", goal)
        for text, case, goal in (
            ("Qwen3-0.6B's shape, a stream's longest gap while a 4,000-token prompt arrives", "longest gap", 5),
            ("The host's part of a step at batch 64", "host time, batch 64, 0 drafts", 3),
            ("The host's part of a step at batch 64, with 3 drafts", "host time, batch 64, 3 drafts", 3),
            ("A whole step of a one-layer toy model at batch 128", "toy step, batch 128", 1.6),
            ("A whole step of a one-layer toy model at batch 1", "toy step, batch 1", 1),
            ("4 layers of LLaDA-8B, int8, prompt 1,000, plain dual cache", "dual cache", 1),
        )
    ),
    Target(
        f"4 layers of LLaDA-8B, int8, prompt 1,000: {BOTH_OPTIONS}",
        cpu("opening", "decode"),
        ratio("plain", "both options"),
        ">=",
        1.9,
    ),
    Target(
        "4 layers of LLaDA-8B, int8, `suffix_window=96`: time of the first block at `gen_length=4000`, over 256",
        cpu("opening", "first block"),
        ratio("answer 4000", "answer 256"),
        "<=",
        1.1,
    ),
    *(
        Target(f"SDAR-8B's shape, int8, served to four clients: {text}", cpu("served", case), measure, unit=unit)
        for text, case, measure, unit in (
            ("peak memory", "process", value("peak bytes", 1e-9), " GB"),
            ("first text after a new system prompt", "new prompt", value("median seconds to first text"), " s"),
            ("first text after a known system prompt", "known prompt", value("median seconds to first text"), " s"),
            ("tokens a second after a known system prompt", "known prompt", value("tokens a second"), ""),
        )
    ),
    *(
        Target(
            f"H100 {model}, bf16, batch {batch}, {tokens_a_step} tokens a pass: tokens a second",
            gpu("throughput", "decode", model=model, weights="bf16", batch=batch, tokens_a_step=tokens_a_step),
            value("tokens a second"),
            ">=",
            goal,
            "",
        )
        for model, batch, tokens_a_step, goal in (
            ("LLaDA2.0-mini", 1, 3, 700),
            ("LLaDA2.0-mini", 16, 3, 2500),
            ("SDAR-8B", 32, 2, 3000),
        )
    ),
    Target(
        f"H100 LLaDA-8B, bf16, batch 16, prompt 1,000: {BOTH_OPTIONS}",
        gpu("opening", "decode", model="LLaDA-8B", weights="bf16"),
        ratio("plain", "both options"),
        ">=",
        1.8,
    ),
    # A copy moves each byte twice.
    Target(
        "H100 `score`, bf16, 4,096 rows: share of the copy bandwidth",
        gpu("score", "headline", dtype="bfloat16"),
        ratio("copy", "dlmfast", 50),
        ">=",
        90,
        "%",
    ),
    *(
        Target(
            f"H100 `{policy}` decision, 32 rows, in a graph",
            gpu("decision", "fresh", policy=policy, rows=32),
            value("dlmfast", 1e6),
            "<=",
            15,
            " µs",
        )
        for policy in ("threshold", "factor")
    ),
    Target(
        "H100 DiCo decision, block 256, with its copy to the host",
        gpu("decision", "fresh", policy="dico"),
        value("dlmfast", 1e6),
        "<=",
        100,
        " µs",
    ),
    *(
        Target(
            f"H100 LLaDA-8B: a dual-cache step in {weights}",
            gpu("engine step", "step", model="LLaDA-8B", weights=weights),
            value("cached step", 1e3),
            "<=",
            goal,
            " ms",
        )
        for weights, goal in (("bf16", 6), ("int8", 4))
    ),
    Target(
        "H100 LLaDA-8B: a decode at an unseen prompt length, over a seen one",
        gpu("engine step", "unseen", model="LLaDA-8B", weights="bf16"),
        ratio("unseen", "seen"),
        "<=",
        1.05,
    ),
    Target(
        "H100 LLaDA-8B: an uncached step", gpu("steps", "none", model="LLaDA-8B"), value("step", 1e3), "<=", 32, " ms"
    ),
    Target(
        "H100 LLaDA-8B, dual cache: TPS at batch 8 over batch 1",
        gpu("decode", "batch", model="LLaDA-8B"),
        ratio("dlmfast", "batch 8", 8),
        ">=",
        2,
    ),
    *(
        Target(
            f"{name} step's added work under a ten-field schema, over 3x `score`'s time plus 1 ms",
            facts,
            lambda seconds: seconds["dlmfast"] / (3 * seconds["score"] + 1e-3),
            "<=",
            1,
        )
        for name, facts in (
            ("A CPU", cpu("constraint", "ten fields", dtype="float32")),
            ("H100: a", gpu("constraint", "ten fields", dtype="bfloat16")),
        )
    ),
    Target(
        "Host time of a step at batch 1",
        cpu("engine", "host time"),
        value("step", 1e3),
        "<=",
        0.27,
        " ms",
        limit="The goal is a time, and comes from another processor.",
    ),
    *(
        Target(
            f"Lookahead, {case} with `{policy}`: fewer passes with three drafts",
            cpu("lookahead", case, policy=policy),
            ratio("0", "3"),
            ">=",
            goal,
            limit="The share of steps that commit what the step before ranked first or second. The goals come from "
            "other inputs.",
        )
        for case, policy, goal in (
            ("Sudoku", "topk", 2.13),
            ("Sudoku", "threshold", 1.04),
            ("roberta-base", "threshold", 1.74),
        )
    ),
    Target(
        'CPU decode: time with `lookahead="auto"` over that without',
        cpu("lookahead", "auto"),
        ratio("dlmfast", "no lookahead"),
        "<=",
        1.03,
    ),
    *(
        Target(
            f"{family}, {k} of 32 tokens a step, fp32: speed over the upstream loop",
            cpu("families", "decode", family=family, tokens_a_step=k),
            ratio("upstream loop", "dlmfast"),
            ">=",
            2,
            limit="" if family == "llada2" else SAME_PRODUCTS,
        )
        for family, k in (("a2d-qwen3-mdlm", 8), ("a2d-qwen3-bd3lm", 4), ("a2d-qwen3-bd3lm", 1), ("llada2", 8))
    ),
    Target(
        "a2d-qwen3-bd3lm: a step after a prompt of 1,024 tokens, over one after 128",
        cpu("families", "step"),
        ratio("prompt 1024", "prompt 128"),
        "<=",
        1.35,
        limit="Attention. The longer prompt adds a fifth to a step's arithmetic.",
    ),
    *(
        Target(
            f"`TransducedLM`, {what}: a byte without the model",
            cpu("transducer", case),
            value("byte", 1e3),
            "<=",
            goal,
            " ms",
        )
        for what, case, goal in (
            ("50,257 tokens", "50257 tokens", 10),
            ("through the Penn Treebank normaliser", "Penn Treebank", 20),
        )
    ),
    Target(
        "`TransducedLM`: a byte near the 1,000th, over one near the first",
        cpu("transducer", "50257 tokens"),
        ratio("late", "early"),
        "<=",
        1.2,
    ),
]
