"""Layouts as the command line and a query write them."""

import re
from collections.abc import Iterable

from eaves import InvalidOptionError


def parse_layouts(texts: Iterable[str]) -> dict[str, str]:
    """`name:NCHW->NHWC` for each input or output. A name may hold colons."""
    layouts: dict[str, str] = {}
    for text in texts:
        match = re.fullmatch(r"(.+)[:=]([^:=]*->[^:=]*)", text, re.DOTALL)
        if not match:
            raise InvalidOptionError(
                "a layout is a name, a colon, the model's layout, an arrow and the caller's, as in "
                f"'image:NCHW->NHWC', in quotes since a shell takes > for itself; not {text!r}"
            )
        name, change = match.groups()
        if name in layouts:
            raise InvalidOptionError(f"{name!r} is given two layouts")
        layouts[name] = change
    return layouts
