"""Graph algorithms that know nothing of costs."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def strong_components(edges: Iterable[tuple[int, int]]) -> dict[int, int]:
    """A label for each vertex of `edges`, equal for vertices that reach one another."""
    vertices, ends = np.unique(np.array(list(edges), dtype=np.int64).ravel(), return_inverse=True)
    matrix = coo_array((np.ones(len(ends) // 2), (ends[::2], ends[1::2])), shape=(len(vertices), len(vertices)))
    labels = connected_components(matrix, connection="strong")[1]
    return dict(zip(vertices.tolist(), labels.tolist(), strict=True))


def post_order(roots: Iterable[int], children: Callable[[int], Iterable[int]]) -> list[int]:
    """What `roots` reach in an acyclic graph, children before parents. The last root or child is visited first."""
    order: list[int] = []
    seen: set[int] = set()
    stack = [(root, False) for root in roots]
    while stack:
        vertex, children_done = stack.pop()
        if children_done:
            order.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            stack.append((vertex, True))
            stack.extend((child, False) for child in children(vertex))
    return order
