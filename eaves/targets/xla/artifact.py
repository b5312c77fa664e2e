"""What an XLA target builds from a graph: a program on the attached device, or what can be had without one."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from eaves.bundle.cache import executable_bytes
from eaves.bundle.write import write_bundle
from eaves.files import replacing
from eaves.frontends.fixed_draws import with_fixed_draws
from eaves.frontends.source import CannotRunError, Run
from eaves.options import Options
from eaves.report import Compilation, Report
from eaves.targets.base import Artifact
from eaves.targets.xla.device import Device, topology_of
from eaves.units import scaled
from egraph.cost.estimate import weight_bytes
from egraph.search import Outcome
from lowering.devices import CompileSettings, compiler_version
from lowering.runtime.ahead import CompiledAhead, TooLargeError, compile_ahead
from lowering.runtime.analysis import ExecutableStats
from lowering.runtime.native import fingerprint
from lowering.runtime.program import Program
from lowering.to_jax.compile import donated_positions, has_cudnn_attention
from lowering.to_jax.device_trace import CUDNN_ATTENTION_CALLS
from lowering.to_jax.export import export_graph, self_contained
from lowering.to_jax.trace import draws_random
from tensor_ir.binding import symbols_in
from tensor_ir.errors import InvalidInputError, UnsupportedModelError, listed
from tensor_ir.types import Array
from tensor_ir.weights import Weight


def _run(program: Program, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return program(inputs)
    except InvalidInputError as error:
        raise CannotRunError(str(error)) from None
    except RuntimeError as error:
        if "Out of memory" not in str(error) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise CannotRunError(str(error)) from None


class XlaArtifact(Artifact):
    """Compiled for the attached device, and run there."""

    def __init__(self, outcome: Outcome, options: Options, device: Device | None = None) -> None:
        super().__init__(outcome, options.target)
        platform = device.chip.platform if device else "cpu"
        exact = options.numerics == "exact"
        self.settings = CompileSettings(platform, options.precision, options.donate, options.threads, exact)
        self._device = device
        if device is None or device.attached:
            _ = self.program

    @cached_property
    def program(self) -> Program:
        try:
            return Program(self.graph, settings=self.settings)
        except RuntimeError as error:
            if self._device is None or "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise UnsupportedModelError(
                f"the model does not fit the {self.settings.platform.upper()}: {str(error).splitlines()[0]}. "
                "Use smaller input_shapes, or a device with more memory"
            ) from None

    @property
    def _checked(self) -> Program:
        return self.program

    @property
    def runtime(self) -> str:
        return f"XLA on {self._checked.device_kind}"

    def open(self, optimized: bool = False) -> Run:
        return lambda inputs: _run(self._checked, inputs)

    def open_by_node(self, time_limit: float | None) -> Run:
        if not draws_random(self.graph):
            return self.open()
        return partial(_run, Program(with_fixed_draws(self.graph), settings=self._checked.settings))

    def weight_values(self, weight: Weight) -> Array:
        return self.program.weight_values(weight)

    def save(self, path: Path, report: Report) -> list[Path]:
        suffix = path.suffix.lower()
        with replacing(path) as file:
            if suffix == ".eaves":
                write_bundle(file, self.graph, self.settings, report, self.weight_values, self.executable)
            else:
                file.write(self_contained(self.graph, self.weight_values, self.settings, as_text=suffix == ".mlir"))
        return [path]

    def listings(self) -> dict[str, str]:
        """There is HLO only once something is compiled."""
        try:
            module = export_graph(self.graph, (), self.settings).mlir_module()
        except UnsupportedModelError as error:
            module = f"// {error}\n"
        return {"stablehlo.mlir": module} | ({"final.hlo": text} if (text := self.compiled_text()) else {})

    def compiled_text(self) -> str | None:
        return next((executable.compiled.as_text() for executable in self.program.executables), None)

    def executable(self) -> tuple[dict[str, str], bytes] | None:
        """What a bundle carries, after the fingerprint of where it can be loaded."""
        if self.program.polymorphic:
            return None
        data = executable_bytes(self.graph, self.program.executables[0].compiled, self.settings)
        return None if data is None else (fingerprint(self.settings), data)

    @property
    def compilation(self) -> Compilation:
        executables, kind = self.program.executables, self.program.device_kind
        if not executables:
            return self._compilation(kind, reason="dynamic dims are compiled on the first call at each shape")
        return self._compilation(
            kind, ExecutableStats.of(executables[0].compiled, self.settings.platform), executables[0].seconds
        )

    def _compilation(
        self, kind: str | None, analysis: ExecutableStats | None = None, seconds: float | None = None, **more: Any
    ) -> Compilation:
        if analysis:
            more |= {"memory_bytes": analysis.memory_bytes, **asdict(analysis)}
        if self._device:
            more |= {"device": self._device.chip.name, "device_memory_bytes": self._device.profile.memory_bytes}
        return Compilation(status="compiled" if analysis else "not_compiled", device_kind=kind, seconds=seconds, **more)

    @property
    def warnings(self) -> list[str]:
        warnings, names = [], list(self.graph.input_types)
        reused = {names[position] for position in donated_positions(self.graph, self.settings.donate)}
        if unused := [name for name in self.settings.donate if name not in reused]:
            warnings.append(
                f"these inputs are not updated in place, as no output of the same shape and dtype is left: "
                f"{listed(unused)}. A cache needs a fixed length for that"
            )
        needed = self.compilation.memory_bytes or weight_bytes(self.graph)
        if self._device and needed > self._device.profile.memory_bytes:
            warnings.append(
                f"the model needs at least {scaled(needed, 'B')} of memory, "
                f"and {self._device.profile.name} has {scaled(self._device.profile.memory_bytes, 'B')}"
            )
        return warnings

    @property
    def notes(self) -> list[str]:
        if self._device is None:
            return ["`precision` changes nothing on the CPU."] * (self.settings.precision != "float32")
        return [self._device.note] if self._device.note else []


class DetachedArtifact(XlaArtifact):
    """For a device that is not attached. Its graph is checked on the CPU, under the CPU's name."""

    _device: Device
    ahead: CompiledAhead | None = None
    _not_compiled: str | None = None

    def finish(self) -> None:
        platform, chip = self.settings.platform, self._device.chip
        if not compiler_version(platform):
            self._not_compiled = f"the {platform!r} extra is not installed (eaves[{platform}])"
        elif symbols_in(tuple(self.graph.input_types.values())):
            self._not_compiled = "some dims are dynamic: fix them with input_shapes (--input-shape)"
        else:
            cudnn = chip.gpu is not None and has_cudnn_attention(chip.gpu.compute_capability)
            try:
                self.ahead = compile_ahead(self.graph, self.settings, topology_of(chip), cudnn)
            except TooLargeError as error:
                self._not_compiled = f"the model exceeds the device's memory: {error}"

    @cached_property
    def _checked(self) -> Program:
        return Program(self.graph)

    def weight_values(self, weight: Weight) -> Array:
        """Those that were verified, if any were: the source's may have changed since."""
        return self._checked.weight_values(weight) if "_checked" in vars(self) else weight.load()

    def compiled_text(self) -> str | None:
        return self.ahead.text if self.ahead else None

    def executable(self) -> tuple[dict[str, str], bytes] | None:
        if self.ahead is None or self._needs_the_card:
            return None
        return fingerprint(self.settings, self.ahead.device_kind), self.ahead.executable

    @property
    def _needs_the_card(self) -> bool:
        """cuDNN builds its attention kernels only on the card."""
        return self.ahead is not None and any(name in self.ahead.text for name in CUDNN_ATTENTION_CALLS)

    @property
    def compilation(self) -> Compilation:
        if self.ahead is None:
            return self._compilation(None, reason=self._not_compiled)
        return self._compilation(self.ahead.device_kind, self.ahead.analysis, self.ahead.seconds, ahead_of_time=True)

    @property
    def warnings(self) -> list[str]:
        outcome = (
            f"nothing was compiled for {self._device.chip.name}, since {self._not_compiled}. "
            "The result holds the optimized graph and its StableHLO"
        )
        return [outcome] * (self.ahead is None) + super().warnings

    @property
    def notes(self) -> list[str]:
        name = self._device.chip.name
        built = "The result was compiled ahead of time, and has" if self.ahead else "The result has"
        notes = [f"No {name} is attached. {built} not run on one: any check was of its graph on the CPU."]
        if self.settings.precision != "float32":
            notes.append(f"The CPU multiplies in full float32, so the error of {self.settings.precision} is unchecked.")
        if self._needs_the_card:
            notes.append("cuDNN builds its attention kernels on the card, so a bundle is compiled again as it loads.")
        return super().notes + notes
