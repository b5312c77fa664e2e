"""Input shapes, dims and carried outputs as the command line and a query write them."""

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


def parse_dims(texts: Iterable[str]) -> dict[str, str]:
    return _pairs(texts, "dim", "a dim is a name, an equals sign and sizes, as in seq=1..512 or batch=1,4,8")


def parse_carry(texts: Iterable[str]) -> dict[str, str]:
    return _pairs(texts, "output", "carry takes an output, an equals sign and an input, as in 'present.*=past.*'")


def _pairs(texts: Iterable[str], noun: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise InvalidOptionError(f"{form}; not {text!r}")
        if pairs.setdefault(name, value) != value:
            raise InvalidOptionError(f"{noun} {name!r} is given twice")
    return pairs
