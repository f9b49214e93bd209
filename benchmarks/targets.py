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
    text: str  # names the figure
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
        return "none" if self.bound is None else f"{BOUNDS[self.bound][0]} {self.show(self.goal)}"

    def describe_miss(self, figure: float) -> str:
        # A narrow miss would round to its goal.
        shown = f"{figure:.4g}{self.unit}" if self.show(figure) == self.show(self.goal) else self.show(figure)
        return f"{self.text}: **{shown}**, against a target of {self.show_goal()}."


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
ROUND_THE_PRODUCTS = "The rest is attention, norms, scoring and the engine."
MKL = (
    "On Intel, MKL's products are faster with the weights packed once for each number of token rows. That takes "
    "several copies of them, and dlmfast keeps one."
)
PATHS = {"one copy of the weights": ("F.linear", "oneDNN"), "torch's fastest products": ("F.linear", "oneDNN", "MKL")}

BOTH_OPTIONS = "The speed-up from `suffix_window=96` with `refresh_every=4`"
WIDE = "4 layers of LLaDA-8B (int8, two threads, a prompt of 1,000)"
HOST = "That is the Python and numpy work round the forward pass. A GPU would wait for most of it."
SPEED_OVER_OTHER = ratio("other", "dlmfast")
SAME_PRODUCTS = "Most of the time is in fp32 matrix products, which the plain loop makes too."
TARGETS = [
    Target(
        "Scoring's speed over eager torch's, in fp32", FP32, ratio("torch", "dlmfast"), ">=", 10, limit=AT_THE_CEILING
    ),
    Target("Scoring's speed over eager torch's, in bf16", BF16, ratio("torch", "dlmfast"), ">=", 10),
    Target(
        "Scoring's time over a plain read's, in fp32",
        FP32,
        ratio("dlmfast", "read"),
        "<=",
        1.5,
        limit="Arithmetic, where memory is as fast as on AMD's Zen: each vector of logits takes 13 instructions.",
    ),
    Target("Scoring's speed over `torch.compile`'s, in bf16", BF16, ratio("torch.compile", "dlmfast"), ">=", 2.5),
    Target(
        "Scoring's speed-up from a second thread",
        cpu("threads", None),
        ratio("dlmfast", "dlmfast, two threads"),
        ">=",
        1.7,
    ),
    Target(
        "DiCo's time for a block of 256, as a share of scoring it",
        cpu("decision", "fresh", policy="dico"),
        ratio("dlmfast select alone", "dlmfast score alone", 100),
        "<=",
        2,
        "%",
    ),
    Target(
        "The time to score and choose when sampling, over greedy",
        cpu("decision", "fresh", policy="threshold", rows=256),
        ratio("dlmfast sampled", "dlmfast"),
        "<=",
        2.5,
    ),
    *(
        Target(
            f"A decode's time over that of its matrix products alone ({case}; {which})",
            cpu("decode", case),
            over_products(*paths),
            "<=",
            1.15 if case == "dual cache" and "MKL" not in paths else 1.25,
            limit=MKL if "MKL" in paths else ROUND_THE_PRODUCTS,
        )
        for which, paths in PATHS.items()
        for case in ("no cache", "dual cache")
    ),
    Target(
        "A roberta-base decode's speed over the plain loop's",
        cpu("decode", "masked LM"),
        ratio("baseline", "dlmfast"),
        ">=",
        1.3,
        limit="The encoder is transformers' own, and is most of a pass.",
    ),
    Target(
        "A step's memory for 126,464-token logits and their scoring",
        cpu("memory", "logits"),
        value("dlmfast", 1e-6),
        "<=",
        20,
        " MB",
    ),
    Target("Peak memory with ten times the prompt", cpu("memory", "prompt"), ratio("long", "short"), "<=", 10),
    *(
        Target(
            f"int8's speed over fp32 on {label}",
            cpu("int8", "decode", vectors=vectors),
            ratio("fp32", f"int8, {target}"),
            ">=",
            goal,
            limit="dlmfast's int8 product is about as fast as oneDNN's."
            if "vnni" in target
            else "Without VNNI, an exact int8 product takes about as many instructions as an fp32 one.",
        )
        for label, vectors, target, goal in (
            ("AVX-512 with VNNI", "native", "avx512_vnni", 3.5),
            ("AVX-512 without VNNI", "native", "avx512", 1.6),
            ("AVX2", "avx2", "avx2", 1.6),
        )
    ),
    *(
        Target(
            f"bf16's speed over fp32 with {label}",
            cpu("int8", "decode", vectors=vectors),
            ratio("fp32", "bf16"),
            ">=",
            0.9,
        )
        for label, vectors in (("all instructions", "native"), ("AVX2", "avx2"))
    ),
    Target(
        "bf16's speed over fp32 in a product of 512 tokens",
        cpu("int8", "bf16 product"),
        ratio("fp32", "bf16"),
        ">=",
        0.9,
    ),
    Target("int8's KL divergence from fp32, over Q8_0's", cpu("int8", "kl"), ratio("int8", "Q8_0"), "<=", 1.5),
    Target(
        "Peak memory of LLaDA-8B in int8",
        cpu("int8", "full size"),
        value("peak bytes", 1e-9),
        "<=",
        11,
        " GB",
    ),
    Target(
        "Loading LLaDA-8B as int8, over a plain read of its files",
        cpu("int8", "full size"),
        ratio("load", "plain read"),
        "<=",
        1.5,
    ),
    *(
        Target(
            f"int8's speed over Fast-dLLM's in bf16, after a prompt of {prompt:,} tokens",
            cpu("peer", "Fast-dLLM, dual cache", prompt=prompt),
            ratio("peer", "int8"),
            ">=",
            4,
            limit="Four fifths of the time is in the int8 products, which are near the processor's peak.",
        )
        for prompt in (100, 1000)
    ),
    *(
        Target(
            f"The {way}'s throughput with 16 clients, as a share of `LLM`'s",
            cpu("server", "random model"),
            ratio("LLM", variant, 100),
            ">=",
            90,
            "%",
            limit="HTTP shares Python's interpreter lock with the engine, and the clients share the two cores.",
        )
        for way, variant in (("server", "server"), ("streaming server", "server, streaming"))
    ),
    *(
        Target(
            f"A small request's time beside {case}, over its time alone",
            cpu("server fairness", case),
            ratio("beside", "alone"),
            "<=",
            3,
            limit="It waits for the pass that has begun, which is not interrupted.",
        )
        for case in (
            "four oversized regexes",
            "the fullest body",
            "a costly constraint, n=7",
            "a costly constraint, n=8",
            "the longest answer",
            "128 of the longest answers",
        )
    ),
    Target(
        "Server memory after 10,000 requests, over that after 1,000",
        cpu("server", "memory"),
        ratio("last", "first"),
        "<=",
        1.02,
    ),
    Target(
        "The work for 8 samples of 8 tokens after one 400-token prompt",
        cpu("prefix", "samples"),
        value("rows"),
        "<",
        900,
        " token rows",
    ),
    Target(
        "The speed-up to first text from a known 4,000-token prefix (two threads)",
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
        Target(
            f"The speed-up since release `{RELEASE}` in {text}",
            cpu("release", case, beside=RELEASE),
            SPEED_OVER_OTHER,
            ">=",
            goal,
            limit=HOST if "host" in case else "",
        )
        for text, case, goal in (
            ("a stream's longest pause for a 4,000-token prompt (Qwen3-0.6B's shape, two threads)", "longest gap", 5),
            ("the engine's own CPU time for a step at batch 64", "host time, batch 64, 0 drafts", 3),
            ("the engine's own CPU time for a step at batch 64 with 3 drafts", "host time, batch 64, 3 drafts", 3),
            ("a one-layer model's step at batch 128", "toy step, batch 128", 1.6),
            ("a one-layer model's step at batch 1", "toy step, batch 1", 1),
            (f"a dual-cache decode on {WIDE}", "dual cache", 1),
            ("a likelihood of 3 tokens after 400 (7 block-causal layers of Qwen3-0.6B, two threads)", "likelihood", 5),
        )
    ),
    Target(
        f"{BOTH_OPTIONS}, on {WIDE}",
        cpu("opening", "decode"),
        ratio("plain", "both options"),
        ">=",
        1.9,
    ),
    Target(
        "A first block's time at `gen_length=4000` over that at 256, with `suffix_window=96` (two threads)",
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
            ("speed after a known system prompt", "known prompt", value("tokens a second"), " tokens/s"),
        )
    ),
    *(
        Target(
            f"{model}'s speed in bf16 at batch {batch}, with {tokens_a_step} tokens a pass",
            gpu("throughput", "decode", model=model, weights="bf16", batch=batch, tokens_a_step=tokens_a_step),
            value("tokens a second"),
            ">=",
            goal,
            " tokens/s",
        )
        for model, batch, tokens_a_step, goal in (
            ("LLaDA2.0-mini", 1, 3, 700),
            ("LLaDA2.0-mini", 16, 3, 2500),
            ("SDAR-8B", 32, 2, 3000),
        )
    ),
    Target(
        f"{BOTH_OPTIONS}, on LLaDA-8B (bf16, batch 16, a prompt of 1,000)",
        gpu("opening", "decode", model="LLaDA-8B", weights="bf16"),
        ratio("plain", "both options"),
        ">=",
        1.8,
    ),
    # A copy moves each byte twice.
    Target(
        "Scoring's share of the copy bandwidth, for 4,096 positions in bf16",
        gpu("score", "headline", dtype="bfloat16"),
        ratio("copy", "dlmfast", 50),
        ">=",
        90,
        "%",
    ),
    *(
        Target(
            f"The time to score and choose by `{policy}`, for 32 positions in a graph",
            gpu("decision", "fresh", policy=policy, rows=32),
            value("dlmfast", 1e6),
            "<=",
            15,
            " µs",
        )
        for policy in ("threshold", "factor")
    ),
    Target(
        "The time to score and choose by DiCo, for 256 positions, with the copy to the host",
        gpu("decision", "fresh", policy="dico"),
        value("dlmfast", 1e6),
        "<=",
        100,
        " µs",
    ),
    *(
        Target(
            f"LLaDA-8B's dual-cache step in {weights}",
            gpu("engine step", "step", model="LLaDA-8B", weights=weights),
            value("cached step", 1e3),
            "<=",
            goal,
            " ms",
        )
        for weights, goal in (("bf16", 6), ("int8", 4))
    ),
    Target(
        "LLaDA-8B's time at a new prompt length, over that at a known one",
        gpu("engine step", "unseen", model="LLaDA-8B", weights="bf16"),
        ratio("unseen", "seen"),
        "<=",
        1.05,
    ),
    Target("LLaDA-8B's uncached step", gpu("steps", "none", model="LLaDA-8B"), value("step", 1e3), "<=", 32, " ms"),
    Target(
        "LLaDA-8B's tokens a second at batch 8 over batch 1, with the dual cache",
        gpu("decode", "batch", model="LLaDA-8B"),
        ratio("dlmfast", "batch 8", 8),
        ">=",
        2,
    ),
    *(
        Target(
            "A ten-field schema's added time in a step, over a budget of three scorings plus 1 ms",
            facts,
            lambda seconds: seconds["dlmfast"] / (3 * seconds["score"] + 1e-3),
            "<=",
            1,
        )
        for facts in (
            cpu("constraint", "ten fields", dtype="float32"),
            gpu("constraint", "ten fields", dtype="bfloat16"),
        )
    ),
    *(
        Target(
            f"The added time of {step}, over the same budget",
            cpu("constraint", case, dtype="float32"),
            lambda seconds, variant=variant: seconds[variant] / (3 * seconds["score"] + 1e-3),
            "<=",
            1,
            limit=limit,
        )
        for step, case, variant, limit in (
            (
                "a sampled step under a ten-field schema",
                "ten fields",
                "sampled",
                "It sums the logits at two scales, and reads half of them again to draw.",
            ),
            (
                "a step under `maxLength`",
                "maxLength",
                "dlmfast",
                "Tokens of each length form a class, so all logits are gathered, and none read in place.",
            ),
        )
    ),
    Target(
        "The engine's own CPU time for a step at batch 1",
        cpu("engine", "host time"),
        value("step", 1e3),
        "<=",
        0.27,
        " ms",
        limit=HOST,
    ),
    *(
        Target(
            f"The passes without lookahead over those with three drafts, on {case} with `{policy}`",
            cpu("lookahead", case, policy=policy),
            ratio("0", "3"),
            ">=",
            goal,
            limit="These targets were set on other inputs.",
        )
        for case, policy, goal in (
            ("Sudoku", "topk", 2.13),
            ("Sudoku", "threshold", 1.04),
            ("roberta-base", "threshold", 1.74),
        )
    ),
    Target(
        'A decode\'s time with `lookahead="auto"` over that without',
        cpu("lookahead", "auto"),
        ratio("dlmfast", "no lookahead"),
        "<=",
        1.03,
    ),
    *(
        Target(
            f"The speed of `{family}` over the plain loop's, with `{policy.partition(':threshold')[0]}`",
            cpu("families", "decode", family=family, policy=policy),
            ratio("upstream loop", "dlmfast"),
            ">=",
            goal,
            limit=SAME_PRODUCTS,
        )
        for family, policy, goal in (
            ("a2d-qwen3-mdlm", "topk:k=8", 2),
            ("a2d-qwen3-bd3lm", "topk:k=4", 2),
            ("a2d-qwen3-bd3lm", "topk:k=1", 2),
            ("llada2", "topk:k=8", 2),
            ("llada2.1", "edit:threshold=0,edit_threshold=0,max_post_steps=3", 1.5),
            ("nemotron", "topk:k=8", 1.5),
            ("nemotron", "speculate", 1.5),
            ("illada", "topk:k=8", 1.5),
            ("llada-moe", "topk:k=8", 1.5),
            ("sdar-moe", "topk:k=2", 1.5),
        )
    ),
    Target(
        "The time of an `a2d-qwen3-bd3lm` step after a prompt of 1,024 tokens, over that after 128",
        cpu("families", "step"),
        ratio("prompt 1024", "prompt 128"),
        "<=",
        1.35,
        limit="Attention to the longer prompt adds a fifth to a step's arithmetic.",
    ),
    *(
        Target(
            f"`TransducedLM`'s own time for a byte, {what}",
            cpu("transducer", case),
            value("byte", 1e3),
            "<=",
            goal,
            " ms",
        )
        for what, case, goal in (
            ("with 50,257 tokens", "50257 tokens", 10),
            ("through the Penn Treebank normaliser", "Penn Treebank", 20),
        )
    ),
    Target(
        "`TransducedLM`'s time for a byte near the 1,000th, over one near the first",
        cpu("transducer", "50257 tokens"),
        ratio("late", "early"),
        "<=",
        1.2,
    ),
    Target(
        "`TransducedLM`'s time for a byte in a text of 10,000, over one in a text of 1,000",
        cpu("transducer", "6 tokens, 10,000 bytes"),
        ratio("byte", "short text"),
        "<=",
        1.3,
    ),
]
