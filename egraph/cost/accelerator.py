"""What XLA's kernels cost on a GPU or a TPU, in the stored and fused forms of `roofline`.

There XLA assigns layouts itself and has good convolutions, so a rewrite pays only by saving launches, bytes or
arithmetic. Nothing asks for a barrier.
"""

from collections.abc import Sequence

from egraph.cost.accelerator_kernels import AcceleratorKernels
from egraph.cost.accelerator_profile import AcceleratorProfile
from egraph.cost.estimate import estimate
from egraph.cost.model import STORED, Offer, Operand
from egraph.cost.roofline import FUSED
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.base import Op, Trait
from tensor_ir.ops.byte_dot import ByteDot
from tensor_ir.ops.composite import Composite, OverAxes, RmsNorm
from tensor_ir.ops.control import RegionOp
from tensor_ir.ops.conv_forms import Patches
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.fused_attention import FusedAttention
from tensor_ir.ops.leaves import Iota
from tensor_ir.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tensor_ir.ops.window import Conv
from tensor_ir.types import TensorType, Type

_UNKNOWN_FORM = 4
"""How many times its expansion a composite costs that is not priced here: most are shaped for the CPU."""


class Accelerator:
    def __init__(self, profile: AcceleratorProfile, precision: str = "float32") -> None:
        self._kernels = AcceleratorKernels(profile, precision)
        self._launch = profile.launch_seconds
        self._is_tpu = profile.platform == "tpu"

    def conversions(self, type_: Type) -> Sequence[Offer]:
        if not isinstance(type_, TensorType):
            return ()
        load = Offer(FUSED, (STORED,), self._kernels.moving(type_.nbytes), type_.nbytes)
        return load, Offer(STORED, (FUSED,), self._launch + load.seconds, type_.nbytes)

    def offers(self, op: Op, result: Type, operands: Sequence[Operand]) -> Sequence[Offer]:
        stored, fused = (STORED,) * len(operands), (FUSED,) * len(operands)
        if op.has(Trait.FREE):
            return [Offer(STORED, stored, 0)]
        if isinstance(op, RegionOp) or not isinstance(result, TensorType):
            return [Offer(STORED, stored, self._launch)]
        kernels = self._kernels
        types = [operand.type for operand in operands if isinstance(operand.type, TensorType)]
        read = op.bytes_read(result, *types)
        moved = read + result.nbytes
        match op:
            case Elementwise() | Iota() | Pad() | Concat():
                return [Offer(FUSED, fused, kernels.computing(max(op.flops(result, *types), result.size)))]
            case Reshape():
                return [Offer(STORED, stored, 0), Offer(FUSED, fused, 0)]
            case Transpose():
                in_a_loop = Offer(FUSED, fused, kernels.computing(result.size))
                # A TPU's kernels read and write any order, so the transpose only changes a layout.
                return [in_a_loop, Offer(STORED, stored, in_a_loop.seconds)] if self._is_tpu else [in_a_loop]
            case Broadcast() | Slice():
                return [Offer(FUSED, stored, kernels.moving(read), read)]
            case OverAxes():
                # A TPU takes each statistic in a kernel of its own. The last pass fuses into the reader.
                passes = (1 if isinstance(op, RmsNorm) else 2) if self._is_tpu else 0
                seconds = passes * self._launch + kernels.moving((passes + 1) * read)
                return [Offer(FUSED, stored, seconds + kernels.computing(result.size), (passes + 1) * read)]
            case Dot() | ByteDot():
                return self._matmul(kernels.dot(op if isinstance(op, Dot) else op.dot, *types), result, types)
            case Conv():
                return self._matmul(kernels.conv(op, result, *types), result, types)
            case FusedAttention() if not self._is_tpu and op.fits_cudnn(*types):
                return [Offer(STORED, stored, kernels.fused_attention(op, result, *types), moved)]
            case Patches():
                return []  # The native kernels gather patches without writing them out.
            case Composite():
                expansion = estimate(op.body(*types), self)
                factor = 1 if isinstance(op, Attention) and _is_whole(op) else _UNKNOWN_FORM
                return [Offer(STORED, stored, factor * expansion.seconds, expansion.bytes)]
        seconds = max(kernels.computing(op.flops(result, *types)), kernels.moving(moved))
        return [Offer(STORED, stored, self._launch + seconds, moved)]

    def _matmul(self, seconds: float, result: TensorType, operands: Sequence[TensorType]) -> list[Offer]:
        moved = result.nbytes + sum(x.nbytes for x in operands)
        offers = [Offer(STORED, (STORED, STORED), seconds, moved)]
        if self._is_tpu:
            # Loops fuse into the kernel. After it, they are still charged a launch, which errs against rewrites.
            offers += [Offer(FUSED, (STORED, STORED), seconds, moved - result.nbytes)]
        return offers


def _is_whole(op: Attention) -> bool:
    """Whether it is not cut up to fit a CPU's cache."""
    return op == Attention(op.score, op.mix, op.fill, op.guarded)
