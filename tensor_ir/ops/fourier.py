"""The discrete Fourier transform."""

from dataclasses import dataclass

import numpy as np

from tensor_ir.dims import static
from tensor_ir.ops.base import Op, require
from tensor_ir.types import FLOAT32, FLOAT64, Array, TensorType, Type


@dataclass(frozen=True)
class Fourier(Op, kind="fourier"):
    """Along one axis of a tensor whose last axis holds real and imaginary parts. The inverse divides by the length."""

    axis: int
    inverse: bool = False

    def infer(self, x: TensorType) -> Type:
        fits = 0 <= self.axis < x.rank - 1 and x.shape[-1] == 2 and x.dtype in (FLOAT32, FLOAT64)
        require(fits, "{} does not fit {}", self, x)
        return x

    def evaluate(self, x: Array) -> Array:
        result = (np.fft.ifft if self.inverse else np.fft.fft)(x[..., 0] + 1j * x[..., 1], axis=self.axis)
        return np.stack([result.real, result.imag], -1)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 3 * result.size * static(result.shape)[self.axis].bit_length()
