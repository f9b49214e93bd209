"""The ways to store a weight matrix, by the value of `quantize` that asks for each."""

from .base import Linear
from .float import FloatLinear
from .int8 import Int8Linear

FORMATS: dict[str | None, type[Linear]] = {None: FloatLinear, "int8": Int8Linear}
