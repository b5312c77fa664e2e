"""Drawing a small graph as a list: a row for each node, and beside the rows a rail for each value still to be read.

Unlike boxes and arrows it needs no text to be measured, never overlaps, and fits a narrow screen.
"""

import itertools
from dataclasses import dataclass

from eaves.reporting.html.changes import operands
from tensor_ir.graph import Node

MOST_ROWS = 28
ROW_HEIGHT = 26
_LANE_WIDTH = 12
_WIDEST = 84


@dataclass(frozen=True)
class Row:
    node: Node
    inside: bool
    """False for a value that the region only reads."""
    x: float
    y: float


@dataclass(frozen=True)
class Drawing:
    rows: list[Row]
    path: str
    width: float
    left_out: int
    """The nodes past the last row."""


def draw(nodes: list[Node]) -> Drawing:
    inside = set(nodes)
    listed = dict.fromkeys(each for node in nodes[:MOST_ROWS] for each in (*operands(node), node))
    shown = list(listed)[:MOST_ROWS]
    reads = {node: operands(node) if node in inside else [] for node in shown}
    lanes = _lanes(reads)
    spacing = min(_LANE_WIDTH, _WIDEST / (max(lanes.values(), default=0) + 1))
    rows = {
        node: Row(node, node in inside, round(_LANE_WIDTH / 2 + lanes[node] * spacing, 1), (place + 0.5) * ROW_HEIGHT)
        for place, node in enumerate(shown)
    }
    path = "".join(_edge(rows[operand], rows[node]) for node in shown for operand in reads[node])
    width = max((row.x for row in rows.values()), default=0) + _LANE_WIDTH / 2
    return Drawing(list(rows.values()), path, width, len(inside.difference(shown)))


def _lanes(reads: dict[Node, list[Node]]) -> dict[Node, int]:
    """A value keeps its lane down to its last reader."""
    last_reader = {operand: node for node, needed in reads.items() for operand in needed}
    lanes: dict[Node, int] = {}
    taken: set[int] = set()
    for node, needed in reads.items():
        taken.difference_update(lanes[operand] for operand in needed if last_reader[operand] is node)
        lanes[node] = next(lane for lane in itertools.count() if lane not in taken)
        if node in last_reader:
            taken.add(lanes[node])
    return lanes


def _edge(start: Row, end: Row) -> str:
    bend = end.y - ROW_HEIGHT / 2
    return f"M{start.x} {start.y}V{end.y - ROW_HEIGHT}C{start.x} {bend} {end.x} {bend} {end.x} {end.y}"
