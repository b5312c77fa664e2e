"""What this processor can do, and the kernels' library for it. It imports no JAX."""

import ctypes
import os
from dataclasses import dataclass
from functools import cache

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from lowering.kernels.build import INSTRUCTION_SETS
from tensor_ir.errors import InvalidOptionError


def cpu_features() -> str:
    return " ".join(sorted(name for name, present in __cpu_features__.items() if present))


_SETTING = "EAVES_KERNELS"


@dataclass(frozen=True)
class Library:
    instruction_set: str
    functions: ctypes.CDLL


@dataclass(frozen=True)
class Missing:
    reason: str

    def __str__(self) -> str:
        return f"Eaves's own CPU kernels are not available: {self.reason}"


@cache
def find_library() -> Library | Missing:
    """That of the fastest instruction set, unless `EAVES_KERNELS` names another, or is `none`."""
    names, chosen = [each.name for each in INSTRUCTION_SETS], os.environ.get(_SETTING)
    if chosen and chosen not in (*names, "none"):
        raise InvalidOptionError(f"{_SETTING} is one of {', '.join(names)} and none, not {chosen!r}")
    features = set(cpu_features().split())
    usable = (
        each for each in INSTRUCTION_SETS if features.issuperset(each.features) and chosen in (None, "", each.name)
    )
    if (best := next(usable, None)) is None:
        return Missing(f"{_SETTING} is {chosen!r}" if chosen else "this processor has neither AVX2 nor NEON")
    if not best.library.exists():
        return Missing("they were not built when Eaves was installed. Install it again with a C++17 compiler at hand")
    try:
        return Library(best.name, ctypes.CDLL(str(best.library)))
    except OSError as error:
        return Missing(f"their library does not load: {error}")
