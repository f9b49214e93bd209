"""`dlmfast bench`."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path

from ..utils.checks import integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="auto", help="auto (the GPU if there is one), cpu, cuda, cuda:1, ...")
    add(
        "--rows",
        type=int,
        nargs="+",
        default=[32, 256],
        metavar="N",
        help="positions; past 256, in whole blocks of 256",
    )
    add("--vocab", type=int, nargs="+", default=[126464], metavar="V", help="vocabulary sizes (default: LLaDA's)")
    add("--dtype", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32", "bfloat16"])
    add("--policy", nargs="+", default=["threshold", "dico"], help="whose whole decision to time")
    add("--threads", type=int, default=1, metavar="N", help="CPU threads (default: 1)")
    add("--rounds", type=int, default=3, metavar="N", help="each figure is the best of this many (default: 3)")
    add("--compile", action="store_true", help="also time torch.compile, which takes a while to start")
    add("--out", type=Path, metavar="FILE", help="also store the figures as JSON, with hardware and versions")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from ..bench import kernels
    from ..bench.store import Store
    from ..diagnostics import machine
    from ..loading.api import read_device
    from ..sampling import policies

    device = read_device(arguments.device)
    threads, rounds = integer("--threads", arguments.threads, 1, 4096), integer("--rounds", arguments.rounds, 1)
    for rows, vocab in itertools.product(arguments.rows, arguments.vocab):
        integer("--vocab", vocab, least=2)
        if integer("--rows", rows, least=1) > kernels.BLOCK and rows % kernels.BLOCK:
            raise ValueError(f"--rows past {kernels.BLOCK} must be a multiple of it, not {rows}")
    for policy in arguments.policy:
        policies.resolve(policy)
    store = arguments.out and Store(arguments.out)

    hardware = machine.hardware()
    print(hardware["gpu"] if device.type == "cuda" else f"{hardware['cpu']}, {hardware['simd']}, threads: {threads}")
    for rows, vocab, name, policy in itertools.product(
        arguments.rows, arguments.vocab, arguments.dtype, [None, *arguments.policy]
    ):
        shape = (rows, vocab, getattr(torch, name), device)
        try:
            comparison = (
                kernels.compare_decision(policy, *shape) if policy else kernels.compare_score(*shape, arguments.compile)
            )
        except RuntimeError as error:
            if "alloc" not in str(error):
                raise
            raise MemoryError(f"no memory for [{rows}, {vocab}] logits; lower --rows or --vocab") from None
        comparison.threads, comparison.rounds = threads, rounds
        record = comparison.run()
        print(f"\n{f'{policy} decision, half masked' if policy else 'score'}, [{rows}, {vocab}], {name}")
        for variant, seconds in comparison.seconds.items():
            speed = "" if policy else f"{record['bytes'] / seconds / 1e9:9.1f} GB/s"
            print(
                f"  {variant:<22}{seconds * 1e3:10.3f} ms{seconds / comparison.seconds['dlmfast']:8.2f}x{speed}",
                flush=True,
            )
        for variant, reason in comparison.failed.items():
            print(f"  {variant:<22}did not run: {reason}")
        if store:
            store.add(record)
    print("\nRatios are to dlmfast's time. A decision is a small part of a step, so they are not a decode's speed-up.")
    return 0
