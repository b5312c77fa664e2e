"""The shapes of LAPACK's buffers. Its handlers size their work by the first operand, and trust the others to fit."""

import re
from typing import Any

from tensor_ir.errors import InvalidModelError

_SIGNATURES = {
    "potrf": ["nn -> nn ."],
    "getrf": ["mn -> mn k ."],
    "geqrf": ["mn -> mn k"],
    "orgqr": ["mn t -> mn"],
    "syevd": ["nn -> nn n ."],
    "geev": ["nn -> n n nn nn .", "nn -> n nn nn ."],
    "gesdd": ["mn -> mn k mm nn .", "mn -> mn k mk kn ."],
    "sytrd": ["nn -> nn n p p ."],
    "gehrd": ["nn -> nn p ."],
    "gees": ["nn -> nn nn n n . .", "nn -> nn nn n . ."],
    "trsm": ["mm mn -> mn", "nn mn -> mn"],
    "gtsv": ["n n n nt -> n n n nt ."],
}
"""After the batch dims that all share. A dot is a scalar, k is the smaller of m and n, and p is n - 1."""
_COMPLEX_NAMES = {"ungqr": "orgqr", "heevd": "syevd", "hetrd": "sytrd"}


def check_buffers(op: Any, target: str) -> None:
    routine = re.sub(r"^lapack_.|_ffi$", "", target)
    routine = _COMPLEX_NAMES.get(routine, routine)
    signatures = _SIGNATURES.get(routine)
    if signatures is None:
        return  # It is not among the stable calls, so its module is trusted.
    if routine == "trsm":
        signatures = [signatures[_setting(op, "side") != "L"]]
    elif routine == "gesdd" and _setting(op, "mode") not in ("N", "S"):
        signatures = signatures[:1]
    shapes = [list(getattr(value.type, "shape", [-1])) for value in (*op.operands, *op.results)]
    if not any(_fits(signature, shapes, len(op.operands)) for signature in signatures):
        raise InvalidModelError(f"the buffers of the call {target!r} do not fit each other: {shapes}. Export it again")


def _setting(op: Any, name: str) -> str:
    """A letter among the call's attributes, which JAX and StableHLO keep under different names."""
    configs = [op.attributes[key] for key in ("mhlo.backend_config", "backend_config") if key in op.attributes]
    try:
        (code,) = (config[name].value for config in configs if str(config) != '""')
        return chr(code)
    except (TypeError, ValueError, LookupError, AttributeError):
        raise InvalidModelError(f"a call of LAPACK has no valid {name!r}. Export it again") from None


def _fits(signature: str, shapes: list[list[int]], operands: int) -> bool:
    letters = [word.strip(".") for word in signature.split() if word != "->"]
    if len(letters) != len(shapes) or signature.split().index("->") != operands:
        return False
    batch = shapes[0][: max(len(shapes[0]) - len(letters[0]), 0)]
    sizes: dict[str, int] = {}
    for word, shape in zip(letters[:operands], shapes, strict=False):
        sizes.update(zip(word, shape[len(batch) :], strict=False))
    m, n = sizes.get("m", 0), sizes.get("n", 0)
    sizes.update(k=min(m, n), p=max(n - 1, 0))
    expected = [[*batch, *(sizes.get(letter) for letter in word)] for word in letters]
    return expected == shapes and all(dim >= 0 for shape in shapes for dim in shape)
