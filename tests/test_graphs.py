"""The pass that a CUDA graph captures, held to a graph's rules on any machine."""

import contextlib
import copy
import dataclasses
import gc
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import FAMILIES, device_of, noise, random_prompts, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dlmfast
from dlmfast.engine import graphs
from dlmfast.kernels import attention, decide, draw, experts, layer, matmul, rope, scan, truncate
from dlmfast.models.synthetic import llada2_config, llada_config, random_model
from dlmfast.ops.buffers import SamplerOutput
from dlmfast.sampling.sampler import Sampler

pytestmark = pytest.mark.kernels

KERNELS = {
    scan: ["scan_kernel"],
    decide: ["decide_kernel"],
    draw: ["draw_kernel"],
    layer: ["add_norm_kernel", "swiglu_kernel", "round_kernel"],
    matmul: ["matmul_kernel"],
    experts: ["router_kernel", "route_kernel", "group_kernel", "grouped_matmul_kernel", "combine_kernel"],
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


@pytest.fixture
def captures(monkeypatch):
    """The pass that each capture was asked for."""
    seen, capture = [], graphs.CudaGraphs._capture
    monkeypatch.setattr(
        graphs.CudaGraphs, "_capture", lambda self, run, out: seen.append(run) or capture(self, run, out)
    )
    return seen


@pytest.mark.parametrize(
    ("name", "options"),
    [*zip(FAMILIES * 2, SETTINGS, strict=False), ("int8", SETTINGS[0]), ("experts", {}), ("int8 experts", {})],
)
def test_a_step_needs_no_value_and_no_other_device(request, monkeypatch, name, options):
    """Meta tensors hold no values, so a host read or a data-dependent shape raises on them."""
    config = llada2_config(64, 2, 2, 1, 96, 500, 8, 24) if "experts" in name else llada_config(64, 2, 2, 96, 500)
    model = random_model(config, device_of("triton"), int8="int8" in name)
    model, decisions, decide = copy.deepcopy(tiny(name, "triton")) if name in FAMILIES else model, [], Sampler.decide
    monkeypatch.setattr(Sampler, "decide", lambda *arguments: decisions.append(arguments) or decide(*arguments))
    dlmfast.decode(model, random_prompts(3, 5), 2, 2, backend="triton", graphs=True, stop_at_eos=False, **options)
    batches = [each.batch for each in graphs._idle[model].captured.values()]
    assert batches
    launches = request.getfixturevalue("launches")
    model.to("meta")
    sampler, backend, job, filters, rule = decisions[0]
    job = dataclasses.replace(job, **{name: on_meta(value) for name, value in vars(job).items()})
    filters = on_meta(filters)

    def step(batch):
        return model.logits(batch, backend), decide(sampler, backend, job, filters, rule).buffer

    for batch in batches:
        batch = batch._make(map(on_meta, batch))
        with mock.patch("torch.autocast", lambda *_, **__: contextlib.nullcontext()):  # it does not know meta
            step(batch)  # the warm-up, which may still copy constants to the device
            with Operations() as operations:
                assert all(each.is_meta for each in step(batch))
        assert [op for op, tensors in operations.seen if not all(tensor.is_meta for tensor in tensors)] == []
    assert all(each.is_meta for _, _, arguments in launches for each in arguments if torch.is_tensor(each))
    launched = {kernel for kernel, _, _ in launches}
    assert {"scan_kernel", "decide_kernel", "rope_kernel"} <= launched
    assert ("matmul_kernel" in launched, "combine_kernel" in launched) == ("int8" in name, "experts" in name)


def on_meta(value):
    if isinstance(value, list):
        return list(map(on_meta, value))
    return value.to("meta") if torch.is_tensor(value) else value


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


def test_buffers_and_graphs_are_reused_across_calls_with_one_read_a_step(monkeypatch, captures):
    model, reads, read = copy.deepcopy(tiny("llada-tiny", "triton")), [], SamplerOutput.read
    options = {"gen_length": 4, "block_length": 2, "policy": "topk", "cache": "dual", "stop_at_eos": False}

    def addresses():
        runner = graphs._idle[model]
        return [runner.kv_cache[0].data_ptr(), runner.inputs.data_ptr(), len(runner.captured)]

    with torch.inference_mode():
        dlmfast.decode(model, random_prompts(6), backend="triton", graphs=True, **options)
    before = addresses()
    monkeypatch.setattr(SamplerOutput, "read", lambda self: reads.append(1) or read(self))
    dlmfast.decode(model, random_prompts(9, seed=1), backend="triton", graphs=True, **options)
    assert addresses() == before and len(reads) == 4 and len(captures) == 1


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("cache", ["dual", "prefix", None])
def test_calls_of_two_sizes_in_turn_need_few_captures(captures, name, cache):
    model = copy.deepcopy(tiny(name))
    for seed in range(2):
        for prompts in (random_prompts(*[100] * 4, seed=seed), random_prompts(1000, seed=seed)):
            policy = "threshold:threshold=0.3" if len(prompts) > 1 else "topk:k=16"
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # 1,000 tokens are past the tiny model's nominal length
                dlmfast.decode(model, prompts, 64, 32, policy, cache, graphs=True, stop_at_eos=False)
    assert len(captures) <= 10


@pytest.mark.parametrize("name", FAMILIES)
def test_prefix_caching_over_all_prompt_lengths_needs_few_captures(monkeypatch, captures, name):
    model = copy.deepcopy(tiny(name))
    # Only shapes matter here, so the layers are skipped.
    logits = noise(512, model.arch.vocab)
    monkeypatch.setattr(model, "logits", lambda batch, _: logits[: len(batch.logits_indices)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for prompt in random_prompts(*range(20, 1300, 20)):
            dlmfast.decode(model, prompt, 256, 32, "topk:k=16", "prefix", graphs=True, stop_at_eos=False)
    assert len(captures) <= 10


def test_the_cache_grows_under_running_requests_and_is_kept_only_within_its_cap(monkeypatch):
    model = copy.deepcopy(tiny("llada-tiny"))
    monkeypatch.setattr("dlmfast.engine.runner.CACHE_STEP", 16)
    engine, prompts = dlmfast.Engine(model, cache="dual", graphs=True), random_prompts(3, 30, 60)
    requests = []
    for prompt in prompts:
        requests.append(engine.add(prompt, gen_length=8, policy="topk"))
        engine.step()
    while engine.busy:
        engine.step()
    expected = dlmfast.decode(model, prompts, 8, policy="topk", cache="dual").tokens
    assert torch.equal(torch.cat([request.result().tokens for request in requests]), expected)
    assert graphs._idle[model].kv_cache[0].shape[2] >= 1 + 93 + 24
    monkeypatch.setattr("dlmfast.engine.runner.total_bytes", lambda _: 1000)
    dlmfast.decode(model, [1], 2, cache="dual", graphs=True)
    assert model not in graphs._idle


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


def test_graph_sizes_are_few_and_hold_their_pass():
    passes = [(n, logits, 1 + n // 33) for n in range(1, 513) for logits in (1, n)]
    padded = [graphs.graph_sizes(*each) for each in passes]
    assert (torch.tensor(padded) >= torch.tensor(passes)).all()
    assert all(sizes[0] <= max(128, 1.5 * each[0]) for sizes, each in zip(padded, passes, strict=True))
    assert len(set(padded)) == 15


@pytest.mark.parametrize("policy", ["topk", "threshold", "factor", "entropy_bound", "margin"])
def test_a_one_step_decision_is_two_launches_and_nothing_else(launches, policy):
    device = device_of("triton")
    logits, tokens = noise(2, 40, 126464).to(device, torch.bfloat16), torch.full((2, 40), 7, device=device)
    with Operations() as operations:
        dlmfast.unmask(logits[:, 8:24], tokens[:, 8:24], 7, policy, "triton", check=False)
    assert [(name, grid) for name, grid, _ in launches] == [("scan_kernel", (32, 31)), ("decide_kernel", (2,))]
    assert {op for op, _ in operations.seen if not op.is_view} == {torch.ops.aten.empty.memory_format}


@pytest.fixture
def fake_cuda(monkeypatch):
    """Sends a CPU model down the CUDA branches. A fake graph replays the last pass that ran while it was capturing."""
    state = SimpleNamespace(fault=None, capturing=None, graphs=weakref.WeakSet(), replays=0)
    forward = graphs.CudaGraphs._forward

    class Graph:
        def __init__(self):
            state.graphs.add(self)

        def replay(self):
            state.replays += 1
            if self.fault != "differs":
                forward(*self.arguments)

    @contextlib.contextmanager
    def capturing(graph, **_):
        state.capturing, graph.fault = graph, state.fault
        try:
            yield
        finally:
            state.capturing = None

    def recording(runner, *arguments):
        if state.capturing is None:
            return forward(runner, *arguments)
        if state.fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        state.capturing.arguments = weakref.proxy(runner), *arguments

    names = ["graph", "graph_pool_handle", "Stream", "stream", "current_stream", "device"]
    fakes = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in names}
    fakes["Stream"].return_value.cuda_stream = 1  # set by the constructor, so the signature does not show it
    fakes["graph"].side_effect = capturing
    for name in ("stream", "device"):
        fakes[name].return_value = contextlib.nullcontext()
    for name, fake in {**fakes, "CUDAGraph": Graph}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(graphs, "can_capture", lambda _: True)
    monkeypatch.setattr(graphs.CudaGraphs, "_forward", recording)
    return state


@pytest.mark.parametrize("fault", [None, "raises", "differs"])
def test_capture_checks_the_graph_and_says_when_it_gives_up(fake_cuda, fault):
    """The CUDA calls are stand-ins with the real signatures: this covers our logic round them, not CUDA."""
    model, fake_cuda.fault = copy.deepcopy(tiny("dream-tiny")), fault
    options = {"gen_length": 4, "policy": "topk", "cache": "dual", "stop_at_eos": False}
    cause = "could not be captured: operation not permitted" if fault == "raises" else "other logits"
    with pytest.warns(RuntimeWarning, match=cause) if fault else contextlib.nullcontext():
        result = dlmfast.decode(model, [1, 2], graphs=True, **options)
    assert torch.equal(result.tokens, dlmfast.decode(model, [1, 2], graphs=False, **options).tokens)
    assert fake_cuda.replays == {None: 5, "raises": 0, "differs": 1}[fault]


def test_a_rejected_graph_lives_as_long_as_its_siblings(fake_cuda):
    """Destroying it would free the cuBLAS workspace that they use."""
    model = copy.deepcopy(tiny("llada-tiny"))
    dlmfast.decode(model, [1], 2, graphs=True)
    fake_cuda.fault = "differs"
    with pytest.warns(RuntimeWarning, match="a step runs eagerly"):
        dlmfast.decode(model, [1] * 40, 2, graphs=True)
    torch.cuda.graph.reset_mock()
    gc.collect()
    assert len(fake_cuda.graphs) == 2
    del graphs._idle[model]
    gc.collect()
    assert not fake_cuda.graphs


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:a step runs eagerly", "error:dlmfast is using")
def test_a_gpu_uses_triton_and_real_graphs_by_default():
    model = copy.deepcopy(tiny("dream-tiny", "triton"))
    assert dlmfast.decode(model, random_prompts(5, 9), 16, 8, cache="dual").backend == "triton"
    captured = graphs._idle[model].captured.values()
    assert captured and all(each.replay is not None for each in captured)
