"""Costs in which the kernels that could win have been timed on this device.

An untimed kernel is priced somewhat below its prediction. So successive searches pick every rival that the cost
model cannot rule out. Those are timed, and the others never need to be.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Self

from pydantic import PositiveFloat, TypeAdapter, ValidationError

from eaves.files import replacing
from eaves.tuning.probes import as_graph, placeholder_weight, reference
from eaves.tuning.stopwatch import Stopwatch
from eaves.tuning.store import timings_folder
from egraph.cost.estimate import predicted_seconds
from egraph.cost.model import CostModel, Offer, Operand
from egraph.cost.pricing import Pricing
from tensor_ir import build
from tensor_ir.dims import static
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.base import Op
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.kernels.epilogue import Epilogue, Kernel, KernelWithEpilogue
from tensor_ir.ops.window import Conv
from tensor_ir.types import TensorType, Type

_ROUNDS = 10
_BENEFIT_OF_DOUBT = 0.8
_WORTH_TIMING = (2e-4, 1.0)
"""Predicted seconds. Below, the call's own noise is as large as the kernel."""

_RATIO = TypeAdapter(PositiveFloat)


@dataclass(frozen=True)
class _Kernel:
    op: Op
    operands: tuple[Operand, ...]

    @classmethod
    def of(cls, op: Op, operands: Sequence[Operand], offer: Offer) -> Self | None:
        """What the offer runs, if that is worth timing. One timing serves a kernel whatever its epilogue is."""
        least, most = _WORTH_TIMING
        if not isinstance(op, Dot | Conv | Attention | Kernel) or not least < offer.seconds < most:
            return None
        if isinstance(offer.detail, tuple):
            op, operands = offer.detail
        if isinstance(op, KernelWithEpilogue):
            op, operands = replace(op, epilogue=Epilogue()), operands[: len(operands) - op.epilogue.arity]
        return cls(op, tuple(operands))

    @cached_property
    def key(self) -> str:
        """The same for the many labellings of one matmul."""
        op, types = self.op, [x.type for x in self.operands if isinstance(x.type, TensorType)]
        form = _as_matrices(op, *types) if isinstance(op, Dot) else (op, [x.shape for x in types])
        text = repr((form, [x.dtype.name for x in types], [x.fixed for x in self.operands]))
        return f"v1-{hashlib.sha256(text.encode()).hexdigest()[:32]}"

    def graph(self) -> Graph:
        operands = (
            placeholder_weight(x.type)
            if x.fixed and isinstance(x.type, TensorType)
            else build.parameter(f"x{n}", x.type)
            for n, x in enumerate(self.operands)
        )
        return as_graph(Node(self.op, list(operands)))


def _as_matrices(op: Dot, a: TensorType, b: TensorType) -> list[list[tuple[tuple[bool, ...], int]]]:
    """The operands' and the result's axes, with neighbours that play the same part merged."""
    sizes = dict(zip((*op.left, *op.right), static((*a.shape, *b.shape)), strict=True))

    def part(label: int) -> tuple[bool, ...]:
        return label in op.left, label in op.right, label < op.rank

    sides = ([label for label in side if sizes[label] != 1] for side in (op.left, op.right, range(op.rank)))
    return [[(role, math.prod(map(sizes.__getitem__, run))) for role, run in groupby(side, part)] for side in sides]


class TimedCosts:
    def __init__(self, model: CostModel, sample_sizes: Mapping[str, int]) -> None:
        self._model, self._pricing = model, Pricing(model, sample_sizes)
        self._unit = predicted_seconds(as_graph(reference()), self._pricing)
        self._ratios: dict[str, float | None] = {}
        """Each kernel's time over the reference's, which does not depend on how busy the machine was."""
        self._untimed_share = 1.0
        self._folder = timings_folder()

    def conversions(self, type_: Type) -> Sequence[Offer]:
        return self._model.conversions(type_)

    def offers(self, op: Op, result: Type, operands: Sequence[Operand]) -> Sequence[Offer]:
        return [self._timed(op, result, operands, offer) for offer in self._model.offers(op, result, operands)]

    def _timed(self, op: Op, result: Type, operands: Sequence[Operand], offer: Offer) -> Offer:
        if (kernel := _Kernel.of(op, operands, offer)) is None:
            return offer
        predicted = self._model.offers(kernel.op, result, kernel.operands)[0].seconds
        seconds = ratio * self._unit if (ratio := self._ratio(kernel)) else predicted * self._untimed_share
        return replace(offer, seconds=seconds + offer.seconds - predicted)

    def settle(self, search: Callable[[], Graph]) -> None:
        """Alternate between searching with these costs and timing, until the search picks nothing new."""
        stopwatch, self._untimed_share = Stopwatch(as_graph(reference())), _BENEFIT_OF_DOUBT
        for _ in range(_ROUNDS):
            untimed = [kernel for kernel in self._kernels(search()) if self._ratio(kernel) is None]
            for kernel in untimed:
                self._remember(kernel, *stopwatch.relative_times([kernel.graph()]))
            if not untimed:
                break
        self._untimed_share = 1.0

    def _kernels(self, graph: Graph) -> list[_Kernel]:
        pricing, found = self._pricing, list[_Kernel]()
        for node in graph.all_nodes():
            operands = tuple(map(pricing.operand, node.inputs))
            offers = pricing.offers(node.op, node.type, operands)
            found += filter(None, (_Kernel.of(pricing.sample_op(node.op), operands, offer) for offer in offers))
        return list({kernel.key: kernel for kernel in dict.fromkeys(found)}.values())

    def _ratio(self, kernel: _Kernel) -> float | None:
        if kernel.key not in self._ratios:
            self._ratios[kernel.key] = None
            with suppress(OSError, ValidationError):
                self._ratios[kernel.key] = _RATIO.validate_json((self._folder / kernel.key).read_bytes())
        return self._ratios[kernel.key]

    def _remember(self, kernel: _Kernel, ratio: float) -> None:
        self._ratios[kernel.key] = ratio
        with suppress(OSError):  # Without a cache it is only timed again.
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._folder / kernel.key) as file:
                file.write(_RATIO.dump_json(ratio))
