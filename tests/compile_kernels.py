"""Compiles every kernel for a GPU that is not here, and prints what the compiled code uses, as JSON.

The real launchers run, on CPU tensors of real shapes, so the kernels get the specialisation that the JIT would give
them. Compiling fails under TRITON_INTERPRET, which is why test_triton_compile.py starts this as a process.
"""

import dataclasses
import functools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from dlmfast.kernels import experts, primitives
from dlmfast.ops.buffers import Banned, SamplerInput
from dlmfast.ops.token_classes import TokenClasses
from dlmfast.ops.triton import TritonBackend
from dlmfast.sampling.policies import resolve

ops = TritonBackend()


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def decisions():
    def job(dtype, rows, block, vocab=126464, **fields):
        logits = torch.empty(1, 1, vocab, dtype=dtype).expand(rows, block, vocab)
        return SamplerInput(logits.as_strided(logits.shape, (0, 0, 1)), mask_id=1000, **fields)

    def decide(job, policy=None):
        return lambda: ops.decide(job, policy and resolve(policy))

    def grid(rows, block, dtype=torch.int64):
        return torch.zeros(rows, block, dtype=dtype)

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        yield f"score {dtype}", decide(job(dtype, 1, 4096))
    for policy in ("topk", "threshold", "factor", "entropy_bound", "margin"):
        yield policy, decide(job(torch.bfloat16, 1, 32, source=grid(1, 32)), policy)
    for block, policy in ((128, "factor"), (256, "entropy_bound"), (512, "factor"), (1024, "topk")):
        yield f"unmask {block}", decide(job(torch.bfloat16, 1, block, tokens=grid(1, block, torch.int32)), policy)
    plain = job(torch.bfloat16, 1, 256, 152064, source=grid(1, 256))
    yield "dico's scores", decide(plain)
    drawn = dataclasses.replace(plain, scale=2.0, uniform=grid(1, 256, torch.float64), banned=Banned((7,)))
    yield "sampled", decide(drawn, "threshold")
    logits = torch.empty(32, 126464, dtype=torch.bfloat16)
    yield "kl", lambda: ops.kl(logits, logits)


def constraints():
    def run(dtype, token_class):
        logits, classes = torch.empty(32, 151936, dtype=dtype), TokenClasses(token_class.int().numpy())
        return lambda: ops.score_classes(logits, torch.arange(32), classes, 1.0)

    yield "classes, one dominant", run(torch.bfloat16, torch.arange(151936).clamp(max=200))
    yield "classes, all small", run(torch.float32, torch.arange(100) // 10)


def top_p():
    yield "top-p", lambda: ops.truncate(torch.empty(1, 152064), torch.empty(1, 3).double())


def layers():
    shapes = {"llada": (4096, 32, 32, 12288), "dream": (3584, 28, 4, 18944)}
    for name, dtype in (("llada", torch.bfloat16), ("dream", torch.float16)):
        width, heads, kv_heads, mlp = shapes[name]

        def run(name=name, dtype=dtype, width=width, heads=heads, kv_heads=kv_heads, mlp=mlp):
            x, cache = torch.empty(32, width, dtype=dtype), torch.empty(2, kv_heads, 1281, 128, dtype=dtype)
            cos, slots = torch.empty(32, 64, dtype=dtype if name == "dream" else None), torch.zeros(32).long()
            norms = x[:2, :128] if name == "dream" else None
            queries = ops.rope(x.new_empty(32, (heads + 2 * kv_heads) * 128), cos, cos, 128, cache, slots, norms)
            ops.attention(torch.zeros(1, 3).long(), slots.int(), slots, 32)(queries, *cache)
            ops.quantize(x)
            for int8 in (False, True):
                ops.add_norm(x, x, x[0], 1e-5, int8)
                ops.swiglu(x.new_empty(32, 2 * mlp), int8)

        yield f"{name} layer {dtype}", run


def products():
    def quantized(rows):
        return torch.empty(rows, 4096, dtype=torch.int8), torch.empty(rows)

    for tokens, outputs in ((32, 4096), (32, 24576), (128, 4096), (128, 24576), (1256, 4096)):
        operands = quantized(tokens), quantized(outputs), None, torch.bfloat16
        yield f"int8 product {tokens} x {outputs}", functools.partial(ops.int8_linear, *operands)


def mixtures():
    """LLaDA2.0-mini's experts. A view repeats one expert's weights, so that nothing large is allocated."""

    def run(tokens, int8):
        def stack(outputs, inputs):
            values = torch.empty(1, outputs, inputs, dtype=torch.int8 if int8 else torch.bfloat16).expand(256, -1, -1)
            return values, torch.empty(256, outputs) if int8 else None

        x = torch.empty(tokens, 2048, dtype=torch.bfloat16)
        chosen, weights = experts.route(
            experts.router_logits(x, torch.empty(256, 2048)), torch.empty(256), 8, 4, 8, 2.5
        )
        experts.mix(ops.quantize(x) if int8 else x, chosen, weights, stack(1024, 2048), stack(2048, 512), x)

    for tokens, int8 in ((32, False), (1024, False), (32, True), (1024, True)):
        yield f"{'int8' if int8 else 'bf16'} experts {tokens}", functools.partial(run, tokens, int8)
    for count, normalize in ((64, False), (128, True)):
        yield f"softmax router {count}", functools.partial(experts.softmax_route, torch.empty(32, count), 8, normalize)


@functools.cache  # many cases launch the same compiled kernel
def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    # PTX already fixes a load's width and a product's instruction, and disassembling takes as long as compiling.
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "loads": sorted(set(re.findall(r"ld\.global[.\w]*|cp\.async\.c[ag]", ptx))),
        "matrix": sorted(set(re.findall(r"mma(?:_async)?\.sync\.aligned\S*?\.(s8|bf16|f16|tf32)\b", ptx))),
        "shared": kernel.metadata.shared,
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    # The launchers ask torch which GPU their tensors are on, and these are on none.
    primitives.capability = lambda device: capability
    compiled, launch = [], triton.runtime.JITFunction.run
    triton.runtime.JITFunction.run = lambda self, *a, **k: compiled.append(launch(self, *a, **{**k, "warmup": True}))
    report = []
    for case, run in (*decisions(), *constraints(), *top_p(), *layers(), *products(), *mixtures()):
        run()
        report += [{"case": case, **describe(kernel)} for kernel in compiled]
        compiled.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
