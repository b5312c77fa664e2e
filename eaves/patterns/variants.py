"""The built-in rules lead toward one canonical form. These lead back to others, for patterns that use them."""

from collections.abc import Collection

from egraph.core.rule import Family, Rule, Stage
from egraph.core.sketch import Sketch
from egraph.rules.constants import is_moderate, uniform
from tensor_ir import build
from tensor_ir.build import call, mul
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.call import NamedCall, spliced
from tensor_ir.ops.composite import LayerNorm, OverAxes, Softmax
from tensor_ir.ops.control import GetTupleElement
from tensor_ir.types import is_float

FAMILY = Family("pattern", Stage.ALGEBRA)


@FAMILY.rule("(mul x #c)", exact=False, fires=lambda s: mul(s.x("a"), 0.125), holds_back=lambda s: mul(s.x("a"), 0))
def as_division(x: Node, c: Node) -> Node | None:
    """x * c = x / (1 / c), where c is one number"""
    number = uniform(c)
    return build.div(x, 1 / number) if number and is_moderate(c) else None


@FAMILY.rule(
    "(add x #c)", exact=True, fires=lambda s: build.add(s.x("a"), 3), holds_back=lambda s: build.add(s.x("a"), 1e30)
)
def as_subtraction(x: Node, c: Node) -> Node | None:
    """x + c = x - (-c), for floats"""
    return build.sub(x, call("neg", c)) if is_moderate(c) else None


@FAMILY.rule("(mul x x)", exact=False, fires=lambda s: mul(x := s.x("a"), x))
def as_square(x: Node) -> Node | None:
    """x * x = x ** 2, for floats"""
    return call("pow", x, 2) if is_float(x.dtype) else None


@FAMILY.rule(
    "(mul x (broadcast (rsqrt y)))",
    "(mul x (rsqrt y))",
    exact=False,
    fires=lambda s: mul(s.x("a 3"), call("rsqrt", s.x("a 1"))),
)
def as_division_by_root(x: Node, y: Node) -> Node:
    """x * rsqrt(y) = x / sqrt(y)"""
    return build.div(x, call("sqrt", y))


@FAMILY.rule("(softmax:op x)", exact=False, fires=lambda s: build.apply(Softmax((1,)), s.x("a 3")))
def expand_softmax(op: OverAxes, x: Node) -> Node:
    """softmax(x) = exp(x - max(x)) / sum(exp(x - max(x)))"""
    return op.expand(x)


@FAMILY.rule("(layer_norm|rms_norm:op x)", exact=False, fires=lambda s: build.apply(LayerNorm((1,), 1e-3), s.x("a 3")))
def expand_norm(op: OverAxes, x: Node) -> Node:
    """rms_norm(x) = x * rsqrt(mean(x * x) + epsilon), and likewise layer_norm"""
    return op.expand(x)


@FAMILY.rule("(relu x)", exact=True, fires=lambda s: call("relu", s.x("a")))
def expand_relu(x: Node) -> Node:
    """relu(x) = max(x, 0)"""
    return call("max", x, 0)


@FAMILY.rule(
    "(max x #c)", exact=True, fires=lambda s: call("max", s.x("a"), 0), holds_back=lambda s: call("max", s.x("a"), 1)
)
def as_relu(x: Node, c: Node) -> Node | None:
    """max(x, 0) = relu(x)"""
    return call("relu", x) if uniform(c) == 0 else None


def _call(s: Sketch) -> Node:
    x = s.x("a 3")
    inner = build.parameter("x", x.type)
    return build.results(Node(NamedCall(label="f", bodies=(Graph((inner,), (call("exp", inner),)),)), [x]))[0]


def reopening(names: Collection[str]) -> Rule:
    """For composites that were chosen on cost, and must win again once the body could be scheduled."""

    def reopen_composite(pick: GetTupleElement, op: NamedCall, operands: tuple[Node, ...]) -> Node | None:
        """composite(x) = its body"""
        return spliced(op.body, operands)[pick.index] if op.label in names else None

    declare = Family(FAMILY.name, Stage.SCHEDULE).rule(
        "(result:pick (named_call:op *operands))", exact=True, fires=_call
    )
    return declare(reopen_composite)


_WANTED_BY = {
    as_division: {"div"},
    as_subtraction: {"sub"},
    as_square: {"pow"},
    as_division_by_root: {"sqrt", "div"},
    expand_softmax: {"exp", "reduce_max"},
    expand_norm: {"reduce_mean"},
    expand_relu: {"max"},
    as_relu: {"relu"},
}


def variant_rules(kinds: Collection[str]) -> list[Rule]:
    """Those that patterns with these ops can use."""
    return [rule for rule, wanted in _WANTED_BY.items() if wanted.issubset(kinds)]
