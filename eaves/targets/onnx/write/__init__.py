"""Target onnx: what the search may choose for it, and writing the result."""

from collections.abc import Iterable

from eaves.frontends.onnx.load import OnnxModel
from eaves.targets.onnx.write.model import write_onnx
from eaves.targets.onnx.write.save import save_onnx
from eaves.targets.onnx.write.support import Opset
from egraph.core.rule import Rule
from egraph.cost.model import CostModel

__all__ = ["onnx_costs", "onnx_rules", "save_onnx", "write_onnx"]

_FOR_XLA_ONLY = ("layout", "algorithm")
"""ONNX Runtime chooses its own layouts and convolution algorithms."""


def onnx_costs(source: OnnxModel) -> CostModel:
    return Opset.of(source.model).costs()


def onnx_rules(rules: Iterable[Rule]) -> list[Rule]:
    return [rule for rule in rules if rule.family not in _FOR_XLA_ONLY]
