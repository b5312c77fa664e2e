"""Constant operands for Reshape and Slice that are right at every size of the symbols, 0 and 1 included."""

from tensor_ir.dims import Dim, Shape, bounds, maximum, minimum, product, substitute, symbols

_END = 2**63 - 1
_HUGE = 1 << 40
"""A size for every symbol at which no clamping happens, to see which constants a dim was made from."""


def unit_axes(longer: Shape, shorter: Shape) -> list[int]:
    """The axes of size 1 whose removal turns one shape into the other, or none if no such axes exist."""
    axes: list[int] = []
    for axis, dim in enumerate(longer):
        position = axis - len(axes)
        if position == len(shorter) or dim != shorter[position]:
            if dim != 1:
                return []
            axes.append(axis)
    return axes if len(longer) - len(axes) == len(shorter) else []


def flatten_axis(source: Shape, target: Shape) -> int | None:
    axes = range(len(source) + 1) if len(target) == 2 else ()
    return next((axis for axis in axes if target == (product(source[:axis]), product(source[axis:]))), None)


def literal_target(source: Shape, target: Shape) -> list[int] | None:
    """Reshape's second operand, where 0 copies a dim and -1 takes the rest."""
    literal = [
        dim if isinstance(dim, int) and dim else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(target)
    ]
    if -1 not in literal:
        return literal
    # The rest is undefined when the other dims multiply to 0.
    others = [dim for dim, entry in zip(target, literal, strict=True) if entry != -1]
    return literal if literal.count(-1) == 1 and bounds(product(others))[0] > 0 else None


def literal_span(start: Dim, size: Dim, step: int, length: Dim) -> tuple[int, int] | None:
    """Slice's start and end on an axis of this length. Negative ones count from its end, and all are clamped."""
    first, last = (_as_written(position, length) for position in (start, start + size * step))
    if step < 0:
        if isinstance(start, int) and isinstance(size, int):
            return first, last if last >= 0 else -_END
        return (-1, -_END) if (start, size, step) == (length - 1, length, -1) else None
    if _at_huge_sizes(start + size * step - length) >= 0:
        last = _END
    spans = [(begin, end) for begin in _readings(first, length) for end in _readings(last, length)]
    for begin, end in spans:
        if begin == start and size in (_count(end - begin, step), maximum(_count(end - begin, step), 0)):
            return first, last
    return None


def _count(distance: Dim, step: int) -> Dim:
    return (distance + step - 1) // step


def _at_huge_sizes(dim: Dim) -> int:
    size = substitute(dim, dict.fromkeys(symbols(dim), _HUGE))
    assert isinstance(size, int)
    return size


def _as_written(position: Dim, length: Dim) -> int:
    from_start, from_end = _at_huge_sizes(position), _at_huge_sizes(position - length)
    return from_end if not isinstance(position, int) and -from_start < from_end < 0 else min(from_start, _END)


def _readings(position: int, length: Dim) -> list[Dim]:
    """Where a written position falls: clamped, or as it is, since a slice in the IR never reaches outside."""
    if position == _END:
        return [length]
    return (
        [position, minimum(position, length)] if position >= 0 else [length + position, maximum(length + position, 0)]
    )
