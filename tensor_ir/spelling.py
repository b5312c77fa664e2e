"""Messages for a name that is not among the known ones."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED = 20


def listed(names: Iterable[str]) -> str:
    names = list(names)
    rest = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + rest if names else "none"


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    known = list(known)
    nearest = get_close_matches(str(name), known, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {name!r}.{guess} The {what}s are: {listed(known)}"
