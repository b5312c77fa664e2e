"""A weight that is used in several arrangements is stored once. Runtimes redo the moves as they load the model."""

from collections import defaultdict
from collections.abc import Iterable

from eaves.targets.onnx.write.terms import Stored, Term
from tensor_ir.dims import static
from tensor_ir.ops.movement import Reshape, Transpose
from tensor_ir.weights import Weight


def untied(terms: Iterable[Term]) -> dict[Term, Term]:
    """What to write in place of each weight that only rearranges another."""
    families: dict[Weight, list[Stored]] = defaultdict(list)
    for term in terms:
        if isinstance(term, Stored) and term.weight.small is None:
            families[_moves(term.weight)[0]].append(term)
    return {
        term: _spelled_out(term)
        for root, family in families.items()
        for term in family
        if len(family) > 1 and term.weight != root
    }


def _moves(weight: Weight) -> list[Weight]:
    """The weight before any move, then the result of each move."""
    steps = [weight]
    while isinstance(steps[-1].op, Transpose | Reshape):
        steps.append(steps[-1].operands[0])
    return steps[::-1]


def _spelled_out(stored: Stored) -> Term:
    scope, (root, *steps) = stored.scope, _moves(stored.weight)
    term: Term = scope.weight(root)
    for step in steps:
        if isinstance(step.op, Transpose):
            term = scope.call("Transpose", [term], step.type, perm=step.op.perm)
        else:
            term = scope.call("Reshape", [term, scope.integers(static(step.type.shape))], step.type)
    return term
