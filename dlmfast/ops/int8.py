"""int8 arithmetic in torch: the definition that the C++ and Triton kernels are tested against.

Weights and activations are both rotated by the same orthogonal matrix, which leaves their product unchanged but
spreads each outlying channel over 64. One scale for each row is then accurate enough, so a layer is a plain
integer product.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

ROTATION = 64


class Quantized(NamedTuple):
    values: torch.Tensor  # int8 [rows, width rounded up to ROTATION]
    scales: torch.Tensor  # float32 [rows]


# A weight as it is stored: values [..., outputs, inputs] and, unless those are floats, scales [..., outputs].
Matrix = tuple[torch.Tensor, torch.Tensor | None]


def rotate(x: torch.Tensor) -> torch.Tensor:
    """[rows, width] in fp32, padded with zeros, with each group of 64 channels times the Hadamard matrix over 8."""
    x = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % ROTATION))
    for distance in (1, 2, 4, 8, 16, 32):
        low, high = x.unflatten(1, (-1, 2, distance)).unbind(2)
        x = torch.stack([low + high, low - high], dim=2).flatten(1)
    return x * 0.125


def quantize(x: torch.Tensor) -> Quantized:
    """A row that holds NaN or infinity gets the scale NaN, so that the fault reaches the logits."""
    rotated = rotate(x)
    peak = rotated.abs().amax(1)
    # Both divisions are tensor by tensor, because torch may turn a division by a number into a product.
    limit = torch.full_like(peak, 127)
    values = (rotated * (limit / peak.clamp(min=1e-30))[:, None]).round_().nan_to_num_(0.0)
    return Quantized(values.to(torch.int8), torch.where(peak.isfinite(), peak / limit, torch.nan))


def int8_linear(x: Quantized, weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """[rows, outputs]: the exact integer product, times the row's scale, times the output's, plus the bias."""
    # float64 holds these sums exactly. The weight is widened in pieces, so that the copy stays small.
    values = x[0].double()
    sums = torch.cat([(values @ piece.double().T).float() for piece in weight[0].split(1024)], dim=1)
    out = sums * x[1][:, None] * weight[1]
    return (out if bias is None else out + bias).to(dtype)
