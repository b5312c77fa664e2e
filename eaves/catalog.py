"""The rules and the targets that this installation has."""

from eaves.options import SUFFIXES
from eaves.report import Record


class RuleInfo(Record):
    name: str
    family: str
    identity: str
    exact: bool
    """Whether it keeps every bit of the result."""


class TargetInfo(Record):
    name: str
    description: str
    profile: str | None
    """The built-in device profile that it is costed with."""
    formats: list[str]
    """The suffixes that its result can be saved under."""


def rules() -> list[RuleInfo]:
    from egraph.rules import RULES

    return [RuleInfo(name=rule.name, family=rule.family, identity=rule.identity, exact=rule.exact) for rule in RULES]


def targets() -> list[TargetInfo]:
    from eaves.targets.xla.target import DEFAULT_DEVICES
    from egraph.cost.accelerator_profile import builtin_accelerators
    from egraph.cost.profile import builtin_profiles

    cpu = builtin_profiles()["cpu"]
    devices = [(name, each.description, name) for name, each in builtin_accelerators().items()]
    devices += [(name, f"The attached {name.upper()}, or else {chip}", chip) for name, chip in DEFAULT_DEVICES.items()]
    return [
        TargetInfo(name="cpu", description=cpu.description, profile=cpu.name, formats=list(SUFFIXES["cpu"])),
        TargetInfo(
            name="onnx",
            description="Portable ONNX, costed for ONNX Runtime",
            profile=None,
            formats=list(SUFFIXES["onnx"]),
        ),
        *(
            TargetInfo(name=name, description=description, profile=profile, formats=list(SUFFIXES["gpu"]))
            for name, description, profile in sorted(devices)
        ),
    ]
