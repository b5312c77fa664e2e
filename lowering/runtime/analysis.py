"""What XLA says of an executable."""

import re
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class ExecutableStats:
    argument_bytes: int
    """Inputs and weights."""
    output_bytes: int
    temporary_bytes: int
    aliased_bytes: int
    """Outputs that take the place of donated inputs."""
    estimated_cycles: int | None
    """The sum of the TPU compiler's own estimates for its kernels. A loop's kernels count once."""

    @classmethod
    def of(cls, compiled: Any, platform: str = "cpu") -> Self:
        memory = compiled.memory_analysis()
        cycles = re.findall(r'"estimated_cycles":"(\d+)"', compiled.as_text()) if platform == "tpu" else []
        return cls(
            memory.argument_size_in_bytes,
            memory.output_size_in_bytes,
            memory.temp_size_in_bytes,
            memory.alias_size_in_bytes,
            sum(map(int, cycles)) if cycles else None,
        )

    @property
    def memory_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.temporary_bytes - self.aliased_bytes
