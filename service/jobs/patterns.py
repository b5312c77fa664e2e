"""The patterns that the operator offers. A request chooses among them by name, and brings no code of its own."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from eaves import InvalidOptionError
from tensor_ir.errors import listed

if TYPE_CHECKING:
    from eaves.patterns import Pattern


def offered_patterns(files: Sequence[Path]) -> dict[str, "Pattern"]:
    if not files:
        return {}
    from eaves.patterns import load_patterns

    return {pattern.name: pattern for path in files for pattern in load_patterns(path)}


def check_offered(names: object, offered: Iterable[str]) -> None:
    offered = list(offered)
    if not isinstance(names, list) or any(name not in offered for name in names):
        raise InvalidOptionError(
            f"over HTTP, patterns is a list of names among those that the server loads from EAVES_PATTERNS "
            f"({listed(offered)}), not {names!r:.200}"
        )
