"""layer_reference.py's operations in Triton. Importing this fails where Triton is not installed."""

from ..kernels.attention import Attention
from ..kernels.layer import add_norm, quantize, swiglu
from ..kernels.matmul import int8_linear, linear
from ..kernels.rope import rope

__all__ = ["Attention", "add_norm", "int8_linear", "linear", "quantize", "rope", "swiglu"]
