"""From the options to the device that a job is for."""

from collections.abc import Sequence
from dataclasses import dataclass

from eaves.options import Options
from egraph.core.rule import Rule
from egraph.cost.accelerator import Accelerator
from egraph.cost.accelerator_profile import AcceleratorProfile, builtin_accelerators, load_accelerator
from egraph.cost.model import CostModel
from lowering.kernels.library import Library, find_library
from tensor_ir.errors import InvalidOptionError, unknown_name
from tensor_ir.graph import Graph

DEFAULT_DEVICES = {"gpu": "gpu:h100", "tpu": "tpu:v5e"}
"""What plain `gpu` and `tpu` mean where none is attached."""

_TOLERANCES = {"tf32": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Device:
    """A GPU or a TPU."""

    chip: AcceleratorProfile
    """What to compile for, if it is not attached."""
    profile: AcceleratorProfile
    """What to search with: the chip's own figures, or the user's."""
    attached: bool
    precision: str
    note: str | None

    @property
    def costs(self) -> CostModel:
        return Accelerator(self.profile, self.precision)

    @property
    def least_tolerance(self) -> float:
        """What the narrower passes cost. They happen only on the device itself."""
        return _TOLERANCES.get(self.precision, 0) if self.attached else 0


def find_device(options: Options) -> Device | None:
    """None for the targets `cpu` and `onnx`."""
    platform = options.platform
    if platform == "onnx" or platform == "cpu":
        if platform == "cpu" and str(options.profile) in builtin_accelerators():
            raise InvalidOptionError(f"profile {options.profile!r} does not describe a CPU: pass it as the target")
        return None
    from lowering.devices import attached_kind  # Target onnx does without JAX, which is slow to import.

    builtin, kind = builtin_accelerators(), attached_kind(platform)
    own = None if options.profile is None else load_accelerator(options.profile)
    if own and own.platform != platform:
        raise InvalidOptionError(
            f"profile {str(options.profile)!r} describes a {own.platform.upper()}, "
            f"but the target is {options.target!r}: use target {own.platform!r}"
        )
    if chip := builtin.get(options.target):
        return Device(chip, own or chip, kind is not None and chip.describes(kind), options.precision, None)
    known = next((profile for profile in builtin.values() if kind and profile.describes(kind)), None)
    chip = own or known or builtin[DEFAULT_DEVICES[platform]]
    note = None
    if not own and not known:
        cause = f"There is no profile of the attached {kind}" if kind else f"No {options.target.upper()} can be used"
        note = f"{cause}, so target {options.target!r} was costed as {chip.name!r}."
    return Device(chip, chip, kind is not None, options.precision, note)


def rules_for(rules: Sequence[Rule], options: Options) -> list[Rule]:
    """Less those whose results only another platform has kernels for."""
    present = {"cudnn": options.platform == "gpu"}
    present["kernels"] = options.platform == "cpu" and isinstance(find_library(), Library)
    return [rule for rule in rules if present.get(rule.family, True)]


def check_donated(options: Options, graph: Graph) -> None:
    for name in options.donate:
        if name not in graph.input_types:
            raise InvalidOptionError(f"donate: {unknown_name('input', name, graph.input_types)}")
