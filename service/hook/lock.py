"""eaves.lock: what each output was made from."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from eaves import InvalidInputError
from service.hook.trees import Tree

LOCK = "eaves.lock"
_FORMAT = 1


@dataclass(frozen=True)
class Figures:
    """Noted when the output is made. They answer the budgets, and play no part in staleness."""

    original_predicted_seconds: float
    predicted_seconds: float
    memory_bytes: int
    file_bytes: int


@dataclass(frozen=True)
class LockRecord:
    source: str
    inputs: dict[str, str]
    """The hash of the source, of its external data, and of each file that an option names."""
    options: str
    """The hash of the options as they are written, so that a new default changes nothing."""
    outputs: dict[str, str]
    figures: Figures
    verification: str

    @property
    def files(self) -> dict[str, str]:
        return self.inputs | self.outputs


def read_lock(tree: Tree) -> dict[str, LockRecord]:
    return parse_lock(tree.read(LOCK) if tree.has(LOCK) else None)


def parse_lock(content: bytes | None) -> dict[str, LockRecord]:
    """The record of each output, by its name."""
    if content is None:
        return {}
    try:
        data = json.loads(content)
        if data["format"] != _FORMAT:
            raise InvalidInputError(f"{LOCK} has format {data['format']!r}, from a newer Eaves: upgrade Eaves")
        return {name: _record(name, **fields) for name, fields in data["models"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidInputError(
            f"{LOCK} is damaged or holds a merge conflict ({error}). "
            "Take either side of the conflict, or delete the file; then run `eaves hook run`"
        ) from None


def _record(name: str, figures: dict[str, Any], **fields: Any) -> LockRecord:
    record = LockRecord(figures=Figures(**figures), **fields)
    texts = record.options, record.verification, record.inputs[record.source], record.outputs[name]
    if not all(isinstance(text, str) for text in texts) or not all(value >= 0 for value in figures.values()):
        raise ValueError(f"the record of {name} is malformed")
    return record


def dump_lock(records: Mapping[str, LockRecord]) -> bytes:
    data = {"format": _FORMAT, "models": {name: asdict(record) for name, record in records.items()}}
    return json.dumps(data, indent=2, sort_keys=True, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
