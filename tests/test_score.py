import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from support import BACKENDS, device_of, noise, same_filters

import dlmfast
from dlmfast import _native
from dlmfast.ops.cpu import CpuBackend
from dlmfast.ops.interface import Backend

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Each SIMD target is a back end of its own here.
TARGETS = ["torch", *(f"cpu:{simd}" for simd in _native.simd_targets()), BACKENDS[-1]]


@pytest.fixture(params=TARGETS)
def score(request, monkeypatch):
    backend, _, simd = request.param.partition(":")
    monkeypatch.setenv("DLMFAST_SIMD", simd)

    def run(logits, **options):
        # Moved as a whole storage, so that strides and offsets survive.
        moved = torch.empty(0, dtype=logits.dtype).set_(logits.untyped_storage()).to(device_of(backend))
        view = moved.as_strided(logits.shape, logits.stride(), logits.storage_offset())
        fields = vars(dlmfast.score(view, backend, **options)).values()
        return dlmfast.Scores(*(None if field is None else field.cpu() for field in fields))

    return run


def assert_right(scores, logits, mask_id=None):
    x = logits.double().numpy()
    allowed = x.copy()
    if mask_id is not None:
        allowed[..., mask_id] = -np.inf
    token, probability = allowed.argmax(-1), special.softmax(x, axis=-1)
    top = np.sort(np.concatenate([allowed, np.full_like(x[..., :1], -np.inf)], -1))
    assert scores.token.dtype == torch.int64 and scores.confidence.dtype == torch.float32
    np.testing.assert_array_equal(scores.token, token)
    confidence = np.take_along_axis(probability, token[..., None], -1)[..., 0]
    np.testing.assert_allclose(scores.confidence, confidence, rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(scores.margin, top[..., -1] - top[..., -2], rtol=1e-6)
    np.testing.assert_allclose(scores.entropy, special.entr(probability).sum(-1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 2, 13, 64, 111, 2047, 2049, 8193, 126464])
def test_matches_float64(score, dtype, vocab):
    logits = (noise(2, vocab) * torch.tensor([[1.0], [7.0]])).to(dtype)
    assert_right(score(logits), logits)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:3, 3:70],
        lambda x: x[:, ::2],
        lambda x: x.transpose(0, 1),
        lambda x: x[..., ::3],
        lambda x: x[:1, :1].expand(2, 2, -1),
        lambda x: x[0, 0],
        lambda x: x.view(2, 2, 2, 101),
        lambda x: x[:, :0],
        lambda x: x.double(),
    ],
)
def test_any_shape_and_stride(score, view):
    logits = view(noise(2, 4, 101).bfloat16())
    scores = score(logits)
    assert scores.token.shape == scores.entropy.shape == logits.shape[:-1]
    assert_right(scores, logits)


def test_awkward_rows(score):
    logits = torch.zeros(7, 9000)
    logits[1, [8500, 4100, 4099]] = 5  # ties across chunks and slices
    logits[2] = torch.linspace(-20, 20, 9000)  # a new best in every chunk
    logits[3, :8900] = -math.inf
    logits[4] = noise(9000) + 30000
    logits[5, :5000] = torch.finfo(torch.float32).min
    logits[6], logits[6, 7000] = -math.inf, -3
    scores = score(logits)
    assert scores.token.tolist()[:4] == [0, 4099, 8999, 8900]
    assert_right(scores, logits)


def test_all_finite_fp16_values_widen_exactly(score):
    values = torch.arange(0, 0x7C00, 617, dtype=torch.int16).view(torch.float16)
    logits = torch.stack([values, -values], dim=1)
    assert torch.equal(score(logits).margin, 2 * values.float())


@pytest.mark.parametrize("mask_id", [0, 4096, 4999])
def test_the_mask_is_in_the_softmax_only(score, mask_id):
    logits = noise(3, 5000) * 3
    logits[:, mask_id] = torch.tensor([40.0, 11.0, -math.inf])
    assert_right(score(logits, mask_id=mask_id), logits, mask_id)


def test_very_confident_rows_keep_their_order(score):
    heights = torch.tensor([30.0, 30.5, 60, 120, 121, 500])
    logits = torch.zeros(6, 300)
    logits[:, 17] = heights
    scores = score(logits)
    assert scores.confidence.tolist() == [1] * 6
    torch.testing.assert_close(scores.log_odds, heights - math.log(299))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("where", "value"), [(0, math.nan), (4200, math.nan), (3, math.nan), (2100, math.inf), (3, math.inf)]
)
def test_a_bad_row_is_named(score, dtype, where, value):
    logits = noise(2, 4201).to(dtype)
    logits[1, :2100], logits[1, where] = -math.inf, value
    with pytest.raises(ValueError, match="row 1 hold NaN or \\+inf"):
        score(logits, mask_id=3)
    unchecked = score(logits, mask_id=3, check=False)
    assert unchecked.token[1] == -2 and unchecked.confidence.isnan().tolist() == [False, True]


def test_a_row_with_no_token_to_choose_is_named(score):
    logits = torch.full((1, 5), -math.inf)
    with pytest.raises(ValueError, match="row 0"):
        score(logits)
    logits[0, 2] = 1
    with pytest.raises(ValueError, match="row 0"):
        score(logits, mask_id=2)


@given(st.integers(1, 7000), st.sampled_from(DTYPES), st.floats(0.01, 40), st.integers(0, 2**31))
def test_cpu_on_random_rows(vocab, dtype, scale, seed):
    logits = (noise(5, vocab + 1, seed=seed) * scale).to(dtype)
    assert_right(dlmfast.score(logits, "cpu", mask_id=seed % vocab), logits, seed % vocab)


@pytest.mark.parametrize("simd", _native.simd_targets())
def test_rows_that_differ_only_in_order_tie_exactly(simd, monkeypatch):
    """Which chunks are read in place depends on where the top token is, and must not break a tie."""
    monkeypatch.setenv("DLMFAST_SIMD", simd)
    logits = torch.full((4, 20000), -3.3)
    logits[range(4), [0, 2500, 9000, 19999]] = 9
    scores = dlmfast.score(logits, "cpu")
    assert len(set(scores.log_odds.tolist())) == len(set(scores.entropy.tolist())) == 1


@pytest.mark.parametrize("rise", [0.5, 1.9, 2.1, 50, 200])
def test_a_later_runner_up_is_found(score, rise):
    logits = noise(2, 12000).clamp(max=2)
    logits[:, 5], logits[0, 7000], logits[1, [3000, 7000]] = 300, 2 + rise, 300
    assert_right(score(logits), logits)


@given(
    st.sampled_from(_native.simd_targets()),
    st.integers(1, 5000),
    st.sampled_from([None, 0.013, 0.51, 0.937]),
    st.sampled_from([None, 1, 7, 10**30]),
    st.sampled_from([0.3, 1, 1e30]),
)
def test_cpu_truncates_as_a_sort_does(simd, vocab, top_p, top_k, scale):
    logits = (noise(3, vocab + 2, seed=vocab) * 4).bfloat16().float()  # many ties
    logits[1, 1::3], logits[2] = -math.inf, -math.inf
    expected = logits.clone()
    CpuBackend(simd).truncate(logits[:, :vocab], same_filters(logits, scale, top_p, top_k))
    Backend().truncate(expected[:, :vocab], same_filters(logits, scale, top_p, top_k))
    assert torch.equal(logits, expected)


def test_threads_do_not_change_a_bit():
    logits, before = noise(16, 20000), torch.get_num_threads()
    results = []
    for threads in (1, 2, before):
        torch.set_num_threads(threads)
        results.append(dlmfast.score(logits, "cpu").entropy)
    assert torch.equal(results[0], results[1])


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((torch.ones(2, 3, dtype=torch.int64),), {}, "floating-point"),
        (([1.0, 2.0],), {}, "floating-point"),
        ((torch.ones(2, 0),), {}, "vocabulary"),
        ((torch.ones(2, 3), "gpu"), {}, "unknown backend 'gpu'"),
        ((torch.ones(2, 3),), {"mask_id": 3}, "mask_id 3 is outside"),
        ((torch.ones(2, 3, device="meta"),), {}, "tensors on meta"),
    ],
)
def test_bad_arguments(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        dlmfast.score(*arguments, **options)


def test_logits_that_need_gradients():
    assert dlmfast.score(torch.tensor([0.0, 1.0], requires_grad=True)).token == 1
