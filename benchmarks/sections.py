"""The tables of the benchmarks page. To show a new group of records, add a `Section` to one of the two lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import plots
from targets import Record

Row = dict[str, object]  # cells by their column's heading

SHOWN_KERNELS = 10


@dataclass(frozen=True)
class Section:
    """It is left out while no record has its facts."""

    title: str
    method: str  # `{name}` is that fact of the first record
    facts: dict[str, Any]  # which records
    rows: Callable[[Record], Row | Iterator[Row]] | None
    plot: plots.Plot | None = None


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if abs(seconds) >= 0.9995 else (1e3, "ms") if abs(seconds) >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:,.0f} {unit}" if abs(seconds * scale) >= 100 else f"{seconds * scale:.3g} {unit}"


def times(record: Record, headings: dict[str, str] | None = None, over: str | None = None) -> Row:
    """A cell for each variant that `headings` names, or for all. With `over`, also its speed over that variant's."""
    seconds, failed, row = record["seconds"], record.get("failed", {}), Row()
    for name, heading in (headings or {name: name for name in (*seconds, *failed)}).items():
        if name in seconds:
            speed = f" ({seconds[over] / seconds[name]:.1f}x)" if over in seconds and name != over else ""
            row[heading] = duration(seconds[name]) + speed
        elif name in failed:
            row[heading] = "did not run"
    return row


def model(record: Record) -> Row:
    return {"Model": record["model"], "Weights": record["weights"]}


def throughput(record: Record) -> Row:
    speed = f"{record['values']['tokens a second']:,.0f} tokens/s"
    return {**model(record), "Batch": record["batch"], "Tokens a pass": record["tokens_a_step"], "Speed": speed}


def fast_dllm(record: Record) -> Row:
    headings = {"peer": "Fast-dLLM, bf16", "bf16": "dlmfast, bf16", "int8": "int8", "window": "int8 and the window"}
    return {"Prompt": f"{record['prompt']:,} tokens", **times(record, headings, over="peer")}


def weight_formats(record: Record) -> Iterator[Row]:
    for name in record["seconds"]:
        if name.startswith("int8, "):
            cells = times(record, {"fp32": "fp32", "bf16": "bf16", name: "int8"}, over="fp32")
            yield {"Instructions": f"`{name.removeprefix('int8, ')}`", **cells}


def caches(record: Record) -> Row:
    whole = {"Model": record["model"], "`cache`": record["case"], "Whole decode": duration(sum(record["steps"]))}
    return whole | times(record, {"step": "Median step", "decision": "Of which scoring and choosing"})


def plain_loop(record: Record) -> Row:
    cells = times(record, {"upstream loop": "Plain loop", "dlmfast": "dlmfast"}, over="upstream loop")
    return {"Family": record["family"], "Layers": record["layers"], "Policy": f"`{record['policy']}`", **cells}


def whole_decode(record: Record) -> Iterator[Row]:
    if record["case"] != "batch":
        sizes = {"Prompt + answer": f"{record['prompt']:,} + {record['answer']} tokens"}
        headings = {"baseline": "Plain loop", "eager": "dlmfast without graphs", "dlmfast": "dlmfast"}
        name = f"{record['model']}, {record['dtype']}, {record['case']}"
        yield {"Case": name, **sizes, **times(record, headings, over="baseline")}


def batches(record: Record) -> Row:
    speeds = {
        size: size * record["answer"] / record["seconds"][name] for size, name in ((1, "dlmfast"), (8, "batch 8"))
    }
    return {"Model": record["model"], **{f"Batch {size}": f"{speed:,.1f} tokens/s" for size, speed in speeds.items()}}


def scoring(record: Record) -> Row:
    headings = {"torch": "Eager torch", "torch.compile": "`torch.compile`", "dlmfast": "dlmfast", "read": "Plain read"}
    return {"Logits": record["dtype"], **times(record, headings, over="torch")}


def lookahead(record: Record) -> Iterator[Row]:
    if passes := record.get("values"):
        cells = {f"`lookahead={n}`": f"{count:,} passes ({passes['0'] / count:.2f}x)" for n, count in passes.items()}
        yield {
            "Input": record["case"],
            "Policy": f"`{record['policy']}`",
            **cells,
            "`lookahead=0`": f"{passes['0']:,} passes",
        }


def refresh_every(record: Record) -> Row:
    cells = times(record, {"window": "The window alone", "both": "With `refresh_every=4`"}, over="window")
    return {"Prompt": f"{record['prompt']:,} tokens", **cells}


def both_options(record: Record) -> Row:
    cells = times(record, {"plain": "Plain dual cache", "both options": "With both options"}, over="plain")
    return {**model(record), "Batch": record["batch"], **cells}


def int8_accuracy(record: Record) -> Iterator[Row]:
    for name, kl in record["values"].items():
        agreement = f"{record['same_top_token'][name]:.1%}"
        yield {"Weights": name, "KL divergence from fp32": f"{kl:.4f} nats", "Same likeliest token": agreement}


def full_size(record: Record) -> Row:
    values = record["values"]
    names = ("plain read", "load", "first step", "cached step")
    steps = {name.capitalize(): duration(values[name]) for name in names if name in values}
    return {"Peak memory": f"{values['peak bytes'] / 1e9:.1f} GB", **steps}


def constraint(record: Record) -> Row:
    headings = {"score": "Scoring, unconstrained", "dlmfast": "Added, greedy", "sampled": "Added, sampling"}
    case = {"Schema": record["case"], "States": record["states"], "Logits": record["dtype"]}
    return case | times(record, headings)


def schema_passes(record: Record) -> Iterator[Row]:
    shares = [record["outcomes"][name] / record["schemas"] for name in ("passed", "accepted an invalid instance")]
    ours = {"dlmfast": (f"{shares[0]:.1%}", f"{shares[1]:.1%}")}
    published = {"llguidance": ("78.8%", ""), "XGrammar": ("71.8%", "12.1%"), "outlines-core": ("62.4%", "7.3%")}
    for name, (passed, unsound) in (ours | published).items():
        source = f"{record['schemas']} of them, measured" if name in ours else "all, published"
        yield {
            "Engine": name,
            "Schemas": source,
            "Passed": passed,
            "Accepted an invalid instance": unsound or "not quoted",
        }


def schema_outcomes(record: Record) -> Iterator[Row]:
    for name, count in sorted(record["outcomes"].items(), key=lambda each: -each[1]):
        yield {"Outcome": name, "Schemas": count}


def schema_builds(record: Record) -> Row:
    return {name.capitalize(): duration(seconds) for name, seconds in record["values"].items()}


def first_text(record: Record) -> Row:
    headings = {"first text, alone": "One client", "first text, 16 clients": "16 clients"}
    return {"Model": record["case"], **times(record, headings)}


def transducer(record: Record) -> Row:
    values = record["values"]
    if "byte" in values:
        return {"Case": record["case"], "dlmfast's time for a byte": duration(values["byte"])}
    return {
        "Case": record["case"],
        "dlmfast's time for a byte": duration(values["ours"]),
        "The model's": duration(values["model"]),
        "Bits a byte (canonical)": f"{values['bits']:.3f} ({values['canonical bits']:.3f})",
    }


def profile(record: Record) -> Row:
    longest_first = list(record["kernels"].items())
    kernels = [f"`{name}`: {duration(time)}" for name, time in longest_first[:SHOWN_KERNELS]]
    if rest := longest_first[SHOWN_KERNELS:]:
        kernels.append(f"{len(rest)} others: {duration(sum(time for _, time in rest))}")
    cells = times(record, {"step": "Step", "device busy": "Device busy", "host's gap": "Host's gap"})
    return {**model(record), "Batch": record["batch"], **cells, "Kernels": "<br>".join(kernels)}


def product(record: Record) -> Row:
    shape = f"{record['case']}, {record['outputs']} x {record['inputs']}"
    return {"Matrix": shape, "Tokens": record["rows"], **times(record)}


def attention(record: Record) -> Row:
    heads = f"{record['heads']} on {record['kv_heads']}"
    return {"Case": record["case"], "Heads": heads, "Keys": record["keys"], "Queries": record["rows"], **times(record)}


# What a user chooses by. The page opens with these.
COMPARISONS = [
    Section(
        "Tokens a second on a GPU",
        "Whole decodes of {answer} tokens after a prompt of {prompt}, the prompt's pass included, by a warm `Engine` "
        "with no shared prefixes. LLaDA has the dual cache, and the others their exact one.",
        {"group": "throughput"},
        throughput,
    ),
    Section(
        "Against Fast-dLLM",
        "The time for {answer} tokens in blocks of {block}, on {layers} layers of LLaDA-8B. Both sides use the dual "
        "cache and make {passes} forward passes. Fast-dLLM is its own code at commit `{peer}`, under transformers "
        "{peer_transformers}. Each figure is one timed run after a warm-up, on a Zen 5. The bf16 columns do the same "
        "work, though their tokens are not all equal. int8 and the window, "
        "[`suffix_window={suffix_window}`](going-fast.md#what-each-one-costs), are approximations; the window has "
        "little to leave out of so short an answer. The repository has no script that runs Fast-dLLM.",
        {"group": "peer"},
        fast_dllm,
    ),
    Section(
        "int8, bf16 or fp32 on a CPU",
        "The time for one block of 32 tokens after a prompt of 128, with the dual cache, on {layers} layers of "
        "LLaDA-8B. [The instructions](int8.md#on-a-cpu) are those of dlmfast's kernels; for `avx2`, torch is held to "
        "them too.",
        {"group": "int8", "case": "decode"},
        weight_formats,
    ),
    Section(
        "Which cache",
        "One decode of {answer} tokens in blocks of {block} after a prompt of {prompt}, in {dtype}, under each "
        "[KV cache](caches.md#kv-caches). [Scoring](policies.md#scores) is a small part of a step, so a scoring "
        "kernel's speed-up is not a decode's.",
        {"group": "steps"},
        caches,
        plots.STEPS,
    ),
    Section(
        "A known prefix",
        "The time to an answer's first text, when its prompt is a prefix of {prefix:,} tokens and a turn of {turn}. "
        "The model is block-causal, with {model}'s shape, so it can [reuse the prefix](caches.md#shared-prefixes).",
        {"group": "prefix", "case": "first text"},
        lambda record: times(record, {"new prefix": "New prefix", "known prefix": "Known prefix"}, over="new prefix"),
    ),
    Section(
        "The other families",
        "The time for 64 tokens (iLLaDA 32, `speculate` 6) after a prompt of 128, in fp32. The plain loop is our own "
        "eager torch code, which does the work of the family's published sampler, caches included. Both give the same "
        "tokens. With random weights nearly every draft of `speculate` is wrong, so its row shows the cost of a round.",
        {"group": "families", "case": "decode"},
        plain_loop,
    ),
]

DETAILS = [
    Section(
        "A GPU step's kernels, and the host's gap",
        "A step after the prompt's pass. The host's gap is the step's time without the profiler, less the time in "
        "which the profiler saw the device busy. Where two kernels overlap, the time counts for the earlier one.",
        {"group": "profile"},
        profile,
    ),
    Section(
        "A GPU step, by kind",
        "The median step with the dual cache, by the host's clock, after a prompt of {prompt:,} tokens.",
        {"group": "engine step", "case": "step"},
        lambda record: model(record) | times(record),
    ),
    Section(
        "A GPU step with drafts",
        "The median step with the dual cache, by the number of [lookahead](caches.md#lookahead) drafts.",
        {"group": "engine step", "case": "lookahead"},
        lambda record: model(record) | times(record),
    ),
    Section(
        "The int8 product on a GPU",
        "One product by each of LLaDA-8B's matrices, beside torch's int8 and bf16 products, each in a CUDA graph.",
        {"group": "product"},
        product,
    ),
    Section(
        "Attention on a GPU",
        "One layer's attention in bf16, beside torch's `scaled_dot_product_attention` (SDPA), each in a CUDA graph.",
        {"group": "attention"},
        attention,
    ),
    Section(
        "Against plain torch",
        "A whole decode. The plain loop, `benchmarks/baseline.py`, is our own eager model and loop, which do the work "
        "of the public decoders. In fp32 both give the same tokens. roberta-base has its real weights.",
        {"group": "decode"},
        whole_decode,
    ),
    Section(
        "Batching",
        "Whole decodes of {answer} tokens after a prompt of {prompt}, with the dual cache.",
        {"group": "decode", "case": "batch"},
        batches,
    ),
    Section(
        "Scoring",
        "The time to score [{rows}, {vocab}] logits. Eager torch is softmax, argmax and gather, as in LLaDA, and "
        "`torch.compile` gets the fastest form that we found for it. They give token and confidence; dlmfast also "
        "gives margin and entropy. The plain read is torch's sum of the same bytes, and is about the ceiling.",
        {"group": "score", "case": "headline"},
        scoring,
    ),
    Section(
        "Scoring, by the vocabulary's size",
        "{rows} positions in {dtype}; `torch float64` is Fast-dLLM's form. A slope under 1 shows a fixed cost at the "
        "small end; one over 1, logits that outgrow a cache.",
        {"group": "score", "case": "by vocabulary"},
        None,
        plots.VOCABULARY,
    ),
    Section(
        "Passes that lookahead saves",
        "Without a cache, on real weights: the bundled model on 200 Sudokus, and roberta-base on 36 sentences with "
        "half their tokens masked. These counts do not depend on the hardware.",
        {"group": "lookahead"},
        lookahead,
    ),
    Section(
        "What `refresh_every` saves",
        "It is [a trade to measure](going-fast.md#a-trade-to-measure-refresh_every), with no published accuracy. These "
        "are dlmfast's int8 runs from [the comparison with Fast-dLLM](#against-fast-dllm).",
        {"group": "peer"},
        refresh_every,
    ),
    Section(
        "The window and `refresh_every` together",
        "{answer} tokens after a prompt of {prompt:,}, with `suffix_window={suffix_window}` and "
        "`refresh_every={refresh_every}`.",
        {"group": "opening", "case": "decode", "device": "cuda"},
        both_options,
    ),
    Section(
        "int8's accuracy",
        "SmolLM2-135M-Instruct's next-token distributions over {tokens} tokens of the Apache licence. Q8_0 is our "
        "simulation of llama.cpp's format of that name.",
        {"group": "int8", "case": "kl"},
        int8_accuracy,
    ),
    Section(
        "All of LLaDA-8B in int8 on a CPU",
        "A random bf16 checkpoint of 16 GB is loaded from disk as int8, and decodes after a prompt of 128 tokens. "
        "The load and a plain read of the files, which keeps nothing, each start with the files out of the cache.",
        {"group": "int8", "case": "full size"},
        full_size,
    ),
    Section(
        "Real JSON schemas",
        "A random sample of the 11,306 schemas of MaskBench (`guidance-ai/jsonschemabench` at ba103c7; Geng et al., "
        "arXiv 2501.10868), with GPT-2's tokenizer. A schema passes if it is built, and `Constraint.matches` is right "
        "on all its instances, valid and invalid. dlmfast was developed on this sample, so other schemas may pass less "
        "often. The other figures are MaskBench's own, of March 2025. `pytest benchmarks/bench_schemas.py -s --schemas "
        "FILE` measures it.",
        {"group": "schemas"},
        schema_passes,
    ),
    Section("Why a real schema fails", "For the same sample.", {"group": "schemas"}, schema_outcomes),
    Section(
        "The time to build a real schema",
        "For the same sample: the processor time of the child process, with its start.",
        {"group": "schemas"},
        schema_builds,
    ),
    Section(
        "What a constraint adds to a step",
        "For one request, with a wholly masked block of 32 and a synthetic vocabulary of 151,936 tokens. One JSON "
        "schema has ten fields; the other gives one of them `maxLength` 50. The logits are random, so the best "
        "path passes that bound, and the step pays for a second search.",
        {"group": "constraint"},
        constraint,
    ),
    Section(
        "The server's time to first text",
        "The median, for streamed requests. The random model is sized so that its pass on one core takes about as "
        "long as LLaDA-8B's is expected to on an H100.",
        {"group": "server latency"},
        first_text,
    ),
    Section(
        "`TransducedLM`",
        "All with `beam=10`. A case named by a size is that many of GPT-2's first tokens, over 1,000 bytes, with a "
        "random model. Penn Treebank adds the normaliser of `scripts/penn_treebank.py` (360 states, 22,083 arcs). "
        "GPT-2 is the real model in fp32, on a paragraph of 365 bytes, or through the normaliser on its first 89. "
        "Bits are for each byte of the original text; canonical counts only the tokenizer's own tokenisation.",
        {"group": "transducer"},
        transducer,
    ),
]
