"""Compiling the kernels: one library for each instruction set of this architecture.

It imports nothing of Eaves's, since the wheel's build runs it before Eaves is installed.
"""

import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "src"

_FLAGS = (
    *("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"),
    *("-fPIC", "-fvisibility=hidden", "-pthread"),
)
_AVX2 = ("-mavx2", "-mfma", "-mf16c")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    machines: tuple[str, ...]
    features: tuple[str, ...]
    """What the processor must have, by NumPy's names."""
    flags: tuple[str, ...]

    @property
    def library(self) -> Path:
        return FOLDER / f"libeaves_{self.name}.so"


INSTRUCTION_SETS = (
    InstructionSet(
        "avx512",
        ("x86_64",),
        ("AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "FMA3", "F16C"),
        (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    ),
    InstructionSet("avx2", ("x86_64",), ("AVX2", "FMA3", "F16C"), _AVX2),
    InstructionSet("neon", ("aarch64", "arm64"), ("ASIMD",), ()),
)
"""The fastest first."""


class BuildError(Exception):
    """The kernels cannot be compiled here."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def kernel_sources() -> list[Path]:
    """All but the entry point for XLA."""
    return sorted(path for path in SOURCES.glob("*.cc") if path.name != "ffi.cc")


def xla_headers() -> Path:
    spec = find_spec("jaxlib")
    if spec is None or spec.origin is None:
        raise BuildError("jaxlib, which holds XLA's headers, is not installed")
    return Path(spec.origin).parent / "include"


def run(command: Sequence[str | Path]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the C++ compiler {str(command[0])!r} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{done.stderr[-4000:]}")


def compile_objects(command: Sequence[str], sources: Sequence[Path], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    objects = [folder / f"{source.stem}.o" for source in sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source, out: run([*command, "-c", source, "-o", out]), sources, objects))
    return objects


def build_libraries(folder: Path = FOLDER) -> list[Path]:
    wanted = [each for each in INSTRUCTION_SETS if platform.machine() in each.machines]
    if not wanted:
        raise BuildError(f"they are not written for {platform.system()} on {platform.machine()}")
    command = [*compiler(), *_FLAGS]
    with TemporaryDirectory(prefix="eaves-") as scratch:
        entry = compile_objects([*command, "-DNDEBUG", f"-isystem{xla_headers()}"], [SOURCES / "ffi.cc"], Path(scratch))
        for each in wanted:
            objects = compile_objects([*command, *each.flags], kernel_sources(), Path(scratch, each.name))
            # Linked under another name first: a running process may have the old library mapped.
            linked = folder / f"{each.library.name}.part"
            run([*command, "-shared", "-s", *entry, *objects, "-o", linked])
            linked.replace(folder / each.library.name)
    return [folder / each.library.name for each in wanted]


if __name__ == "__main__":
    print(*build_libraries(), sep="\n")
