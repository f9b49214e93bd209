"""The function that a CUDA graph captures, held to a graph's rules on any machine."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from support import FAMILIES, device_of, noise, random_prompts, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dlmfast
from dlmfast.engine import graphs
from dlmfast.kernels import attention, decide, draw, layer, rope, scan, truncate
from dlmfast.scoring.buffers import SamplerOutput

pytestmark = pytest.mark.kernels

KERNELS = {
    scan: ["scan_kernel"],
    decide: ["decide_kernel"],
    draw: ["draw_kernel"],
    layer: ["add_norm_kernel", "swiglu_kernel"],
    rope: ["rope_kernel"],
    truncate: ["truncate_kernel"],
    attention: ["attention_kernel", "merge_kernel"],
}
SETTINGS = [
    {"policy": "threshold", "cache": "dual"},
    {"policy": "dico", "cache": "prefix"},
    {"policy": "factor", "temperature": 0.8, "top_p": 0.9, "top_k": 9, "cfg_scale": 1.0, "banned_ids": [3], "seed": 0},
]


@pytest.fixture
def launches(monkeypatch):
    """Replaces the Triton kernels by a list of (name, grid, arguments)."""
    seen = []

    class Recorder:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, grid):
            return lambda *args, **kwargs: seen.append((self.name, grid, [*args, *kwargs.values()]))

    for module, names in KERNELS.items():
        for name in names:
            monkeypatch.setattr(module, name, Recorder(name))
    return seen


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.append((function, [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]))
        return result


def captured_steps(monkeypatch, model, prompts, **options):
    """Each function that a decode captures, with its input buffers."""
    steps, capture = [], graphs.Workspace._capture
    with monkeypatch.context() as patch:
        patch.setattr(graphs.Workspace, "_capture", lambda self, *step: steps.append(step) or capture(self, *step))
        dlmfast.decode(model, prompts, backend="triton", graphs=True, stop_at_eos=False, **options)
    return steps


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("options", SETTINGS)
def test_a_step_needs_no_value_and_no_other_device(request, monkeypatch, name, options):
    """Meta tensors hold no values, so a host read or a data-dependent shape raises on them."""
    model = copy.deepcopy(tiny(name, "triton"))
    steps = captured_steps(monkeypatch, model, random_prompts(3, 5), gen_length=2, **options)
    assert steps
    launches = request.getfixturevalue("launches")
    model.to("meta")
    for function, inputs in steps:
        forward, decision = function.args
        _, cache, *settings = forward.args
        forward = type(forward)(forward.func, model, None if cache is None else cache.to("meta"), *settings)
        inputs = [each.to("meta") for each in inputs]
        with mock.patch("torch.autocast", lambda *_, **__: contextlib.nullcontext()):  # it does not know meta
            function.func(forward, decision, *inputs)  # the warm-up, which may still copy constants to the device
            with Operations() as operations:
                assert function.func(forward, decision, *inputs).buffer.is_meta
        assert [op for op, tensors in operations.seen if not all(tensor.is_meta for tensor in tensors)] == []
    assert all(each.is_meta for _, _, arguments in launches for each in arguments if torch.is_tensor(each))
    assert {"scan_kernel", "decide_kernel", "rope_kernel"} <= {name for name, _, _ in launches}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("options", SETTINGS)
def test_replaying_the_first_function_on_fixed_buffers_gives_the_eager_tokens(name, options):
    model = tiny(name, "triton")
    backend, length = ("triton", 24) if model.device.type == "cuda" else ("cpu", 12)
    for seed in (1, 2):  # the second call replays what the first one captured
        prompts = random_prompts(9, 12, 10, seed=seed)
        eager, replayed = (
            dlmfast.decode(model, prompts, length, 5, backend=backend, graphs=each, **options) for each in (False, True)
        )
        assert torch.equal(replayed.tokens, eager.tokens) and torch.equal(replayed.order, eager.order)


def test_buffers_and_graphs_are_reused_across_calls_with_one_read_a_step(monkeypatch):
    model, reads, read = copy.deepcopy(tiny("llada-tiny", "triton")), [], SamplerOutput.read
    options = {"gen_length": 4, "block_length": 2, "policy": "topk", "cache": "dual"}

    def addresses():
        space = graphs._idle[model]
        return [space.cache.data_ptr(), *(buffer.data_ptr() for buffer, _ in space.captured.values())]

    with torch.inference_mode():
        assert len(captured_steps(monkeypatch, model, random_prompts(6), **options)) in (1, 2)
    before = addresses()
    monkeypatch.setattr(SamplerOutput, "read", lambda self: reads.append(1) or read(self))
    assert captured_steps(monkeypatch, model, random_prompts(9, seed=1), **options) == []
    assert addresses() == before and len(reads) == 4


def test_graphs_are_dropped_when_the_weights_move_and_do_not_keep_the_model():
    model = copy.deepcopy(tiny("llada-tiny"))
    dlmfast.decode(model, [1], 4, cache="dual", graphs=True)
    first = graphs._idle[model]
    dlmfast.decode(model.double(), [1], 4, cache="dual", graphs=True)
    assert graphs._idle[model] is not first
    gc.disable()
    try:
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_buckets_are_few_and_tight():
    assert all(n <= graphs.bucket(n) <= max(n + 7, 1.25 * n) for n in range(1, 5000))
    assert len({graphs.bucket(n) for n in range(1, 4097)}) == 32


@pytest.mark.parametrize("policy", ["topk", "threshold", "factor", "entropy_bound", "margin"])
def test_a_one_step_decision_is_two_launches_and_nothing_else(launches, policy):
    device = device_of("triton")
    logits, tokens = noise(2, 40, 126464).to(device, torch.bfloat16), torch.full((2, 40), 7, device=device)
    with Operations() as operations:
        dlmfast.unmask(logits[:, 8:24], tokens[:, 8:24], 7, policy, "triton", check=False)
    assert [(name, grid) for name, grid, _ in launches] == [("scan_kernel", (32, 31)), ("decide_kernel", (2,))]
    assert {op for op, _ in operations.seen if not op.is_view} == {torch.ops.aten.empty.memory_format}


@pytest.mark.parametrize("fault", [None, "raises", "differs"])
def test_capture_checks_the_graph_and_says_when_it_gives_up(fault):
    """The CUDA calls are stand-ins with the real signatures: this covers our logic round them, not CUDA."""
    runs = []

    def step():
        runs.append(SamplerOutput((1, 1), torch.zeros(25, dtype=torch.uint8)))
        if len(runs) == 2 and fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        runs[-1].values.fill_(len(runs) if fault == "differs" else 1)
        return runs[-1]

    names = ["CUDAGraph", "graph", "graph_pool_handle", "Stream", "stream", "current_stream", "device"]
    fakes = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in names}
    for name in ("graph", "stream", "device"):
        fakes[name].return_value = contextlib.nullcontext()
    space = graphs.Workspace(torch.device("cuda", 0), graphs=True)
    cause = "could not be captured: operation not permitted" if fault == "raises" else "other scores"
    with mock.patch.multiple(torch.cuda, **fakes):
        with pytest.warns(RuntimeWarning, match=cause) if fault else contextlib.nullcontext():
            replay = space._capture(step, [])
        assert replay() is runs[2 if fault else 1]
    assert fakes["CUDAGraph"].return_value.replay.call_count == {None: 2, "raises": 0, "differs": 1}[fault]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:a step runs eagerly", "error:dlmfast is using")
def test_a_gpu_uses_triton_and_real_graphs_by_default():
    model = copy.deepcopy(tiny("dream-tiny", "triton"))
    assert dlmfast.decode(model, random_prompts(5, 9), 16, 8, cache="dual").backend == "triton"
    assert {type(replay) for _, replay in graphs._idle[model].captured.values()} == {graphs.Replay}
