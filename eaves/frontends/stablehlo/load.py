"""Opening a StableHLO module in any of its forms."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.export import Exported
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from eaves.frontends.detect import MLIR_BYTECODE, as_text, is_flatbuffer, read_model_file
from eaves.frontends.stablehlo.exports import deserialize
from eaves.frontends.stablehlo.signature import Argument, arguments, output_names
from lowering.stablehlo.custom_calls import check_module
from lowering.stablehlo.modules import bytecode, check_calls, parse, retype
from lowering.stablehlo.trial import require_parsable
from tensor_ir.errors import InvalidModelError, UnsupportedModelError

_FAULTS = (
    *(ir.MLIRError, struct.error, RuntimeError, ValueError, TypeError),
    *(LookupError, AttributeError, AssertionError, ArithmeticError),
)
"""What parsing arbitrary bytes can raise."""


@dataclass(frozen=True)
class StableHlo:
    module: Any
    """Its `main` takes the arguments that are `used`."""
    arguments: list[Argument]
    output_names: list[str]
    details: dict[str, str]

    @property
    def polymorphic(self) -> bool:
        return not all(isinstance(dim, int) for argument in self.arguments if argument.used for dim in argument.dims)

    def bytecode(self) -> bytes:
        return bytecode(self.module)


def load_stablehlo(source: Path | bytes | Exported, trust: bool) -> StableHlo:
    """The form is told from the content, not the name."""
    label = str(source) if isinstance(source, Path) else "the model"
    module, exported, form = _parse(read_model_file(source) if isinstance(source, Path) else source, label)
    check_module(module, trust)
    main = _entry(module, label)
    _require_one_device(module, exported)
    check_calls(module)
    platforms = exported.platforms if exported else ()
    _settle_platform(main, platforms.index("cpu") if "cpu" in platforms else 0)
    details = {"form": form, **({"platforms": ", ".join(platforms)} if platforms else {})}
    return StableHlo(module, arguments(main, exported), output_names(main), details)


def _parse(source: bytes | Exported, label: str) -> tuple[Any, Exported | None, str]:
    if isinstance(source, Exported):
        return parse(source.mlir_module_serialized), source, "jax.export"
    exported, form = None, "MLIR bytecode"
    data: bytes | str = source
    try:
        if is_flatbuffer(source):
            form = "jax.export"
            exported = deserialize(source)
            data = exported.mlir_module_serialized
        elif not source.startswith(MLIR_BYTECODE):
            data, form = _text(source, label), "MLIR text"
        # Text can crash the parser only through an escaped byte.
        if isinstance(data, bytes) or "\\" in data:
            require_parsable([data])
        return parse(data), exported, form
    except _FAULTS as error:
        detail = re.sub(r'"-":(\d+):(\d+)', r"line \1, column \2", " ".join(str(error)[:600].split()))
        raise InvalidModelError(
            f"{label} is not valid StableHLO in {form} form: it is cut short, damaged, or from a newer JAX ({detail})"
        ) from None


def _text(data: bytes, label: str) -> str:
    text = as_text(data)
    if not text.strip():
        raise InvalidModelError(f"{label} is empty")
    if text.startswith("version https://git-lfs"):
        raise InvalidModelError(f"{label} is a Git LFS pointer; fetch the model itself with `git lfs pull`")
    if "\0" in text:
        raise InvalidModelError(f"{label} is neither MLIR text, MLIR bytecode nor a serialized jax.export")
    if "dense_resource<__elided__>" in text:
        raise InvalidModelError(f"{label} was printed with its large constants left out; print it whole")
    return text


def _entry(module: Any, label: str) -> Any:
    """`main`, or the only public function, which is then given that name."""
    functions = {op.name.value: op for op in module.body if op.operation.name == "func.func"}
    if "main" not in functions:
        public = [op for op in functions.values() if op.sym_visibility is None or op.sym_visibility.value == "public"]
        if len(public) != 1:
            raise InvalidModelError(f"{label} has no function `main`, and {len(public)} public ones; name one `main`")
        ir.SymbolTable.replace_all_symbol_uses(public[0].name.value, "main", module.operation)
        ir.SymbolTable.set_symbol_name(public[0], "main")
        return public[0]
    return functions["main"]


def _require_one_device(module: Any, exported: Exported | None) -> None:
    attributes = module.operation.attributes
    counts = (attributes[name] for name in ("mhlo.num_partitions", "mhlo.num_replicas") if name in attributes)
    devices = max([exported.nr_devices if exported else 1, *(n.value for n in counts if isinstance(n, ir.IntegerAttr))])
    if devices > 1:
        raise UnsupportedModelError(f"the module is sharded over {devices} devices; export it for a single one")


def _settle_platform(main: Any, index: int) -> None:
    """An export for several platforms takes the index of one as its first argument."""
    if main.attributes.get("arg_attrs") is None or not len(main.arguments):
        return
    first, *others = main.attributes["arg_attrs"]
    if "jax.global_constant" not in first or str(first["jax.global_constant"]) != '"_platform_index"':
        return
    argument = main.arguments[0]
    with main.context, ir.Location.unknown(), ir.InsertionPoint.at_block_begin(main.entry_block):
        argument.replace_all_uses_with(stablehlo.constant(ir.Attribute.parse(f"dense<{index}> : {argument.type}")))
        main.entry_block.erase_argument(0)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(others)
        retype(main)
