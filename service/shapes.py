"""Input shapes as the command line and a query write them."""

from collections.abc import Iterable

from eaves import InvalidOptionError


def parse_shapes(texts: Iterable[str]) -> dict[str, list[str]]:
    """`name:1,128` for each input. A name may hold colons, and a scalar has nothing after the last one."""
    shapes: dict[str, list[str]] = {}
    for text in texts:
        name, _, dims = text.rpartition(":")
        if not name:
            raise InvalidOptionError(f"an input shape is a name, a colon and dims, as in input_ids:1,128; not {text!r}")
        if name in shapes:
            raise InvalidOptionError(f"input {name!r} is given two shapes")
        shapes[name] = [dim.strip() for dim in dims.split(",")] if dims else []
    return shapes
