"""The left sides of rules, written as s-expressions.

x                       any value; a name used twice means the same value
#w                      a constant, or a broadcast of one
(transpose:op x)        an op of this kind, whose record is bound to `op`
(mul a b)               an elementwise function; a commutative one matches in either order
(softmax|rms_norm x)    any of several kinds
y@(dot a b)             binds the value of a term to `y`
(concat *xs)            any number of operands, bound to `xs`
(concat *xs (slice x))  the same, where the operand at `position` matches the term
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

_TOKEN = re.compile(r"(?:\w+@)?\(|\)|[^\s()]+")


@dataclass(frozen=True)
class Variable:
    name: str
    constant: bool = False
    mark: int | None = None
    """Only a class with this mark matches. The parts of a wide left side are chained by marks."""


@dataclass(frozen=True)
class PatternNode:
    head: str
    operands: tuple[Pattern, ...]
    op_name: str = ""
    value_name: str = ""
    operands_name: str = ""


Pattern = Variable | PatternNode


def parse(text: str) -> list[PatternNode]:
    """One term for each way to choose among the alternative heads."""
    tokens = iter(_TOKEN.findall(text))
    return _parse_term(next(tokens), tokens)


def _parse_term(opening: str, tokens: Iterator[str]) -> list[PatternNode]:
    heads, _, op_name = next(tokens).partition(":")
    term = PatternNode("", (), op_name, value_name=opening.rstrip("@("))
    choices: list[Sequence[Pattern]] = []
    while (token := next(tokens)) != ")":
        if token.endswith("("):
            choices.append(_parse_term(token, tokens))
        elif token.startswith("*"):
            term = replace(term, operands_name=token[1:])
        else:
            choices.append([Variable(token.lstrip("#"), token.startswith("#"))])
    return [
        replace(term, head=head, operands=operands)
        for head in heads.split("|")
        for operands in itertools.product(*choices)
    ]
