"""Building driver.cc around the kernels, and running calls in it."""

import io
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from lowering.kernels import build
from lowering.kernels.library import cpu_features
from tests.programs import need

XLA_TYPES = {"bool": 1, "int8": 2, "int32": 4, "int64": 5, "uint8": 6, "float16": 10, "float32": 11, "bfloat16": 16}
UNWRITTEN = 0x7B
"""Each byte of a result before the call."""

_SANITIZED = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-g1")
# Scratch memory starts as NaN, so a result that depends on what was there shows it.
_SANITIZER_OPTIONS = "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=1073741824"


@dataclass(frozen=True)
class Request:
    kernel: str
    sizes: list
    numbers: list
    inputs: list
    result: np.ndarray
    """Only its type and its shape count."""
    threads: int = 1
    """If it is negative, the pool fails to start any of them."""
    partial: bool = False

    def encoded(self):
        def listed(items, dtype):
            return np.int64(len(items)).tobytes() + np.array(items, dtype).tobytes()

        def buffer(x, content):
            return np.array([XLA_TYPES[x.dtype.name], x.size, x.nbytes], np.int64).tobytes() + content

        head = listed(list(self.kernel.encode()), np.uint8) + np.int64([self.threads, self.partial]).tobytes()
        head += listed(self.sizes, np.int64) + listed(self.numbers, np.float32) + np.int64(len(self.inputs)).tobytes()
        inputs = b"".join(buffer(x, x.tobytes()) for x in self.inputs)
        return head + inputs + buffer(self.result, bytes([UNWRITTEN]) * self.result.nbytes)


def run(command, requests):
    """For each request, its result or the text of its refusal."""
    text = np.int64(len(requests)).tobytes() + b"".join(each.encoded() for each in requests)
    environment = os.environ | {"ASAN_OPTIONS": _SANITIZER_OPTIONS}
    done = subprocess.run(command, input=text, capture_output=True, env=environment, timeout=900)
    stream, answers = io.BytesIO(done.stdout), []
    for request in requests:
        assert stream.tell() < len(done.stdout), f"{request.kernel} {request.sizes}:\n{done.stderr.decode()[:3000]}"
        refusal, data = (stream.read(np.frombuffer(stream.read(8), np.int64)[0]) for _ in range(2))
        answers.append(refusal.decode() or np.frombuffer(data, request.result.dtype).reshape(request.result.shape))
    assert done.returncode == 0, done.stderr.decode()
    return answers


def command_for(width, cache):
    """A width whose instructions this processor lacks is compiled without them, as it is when named `portable`."""
    name, _, variant = width.partition("-")
    target = next(each for each in build.INSTRUCTION_SETS if each.name == name)
    native = [need(build.compiler()[0]), *build.compiler()[1:]]
    if name == "neon":
        compiler = native if platform.machine() == "aarch64" else [need("aarch64-linux-gnu-g++")]
        emulator = [need("qemu-aarch64"), "-cpu", "cortex-a76" if variant == "dotprod" else "cortex-a53"]
        return [*emulator, _built([*compiler, "-static", "-Werror"], cache / name)]
    if variant != "portable" and set(cpu_features().split()).issuperset(target.features):
        return [_built([*native, *target.flags, *_SANITIZED], cache / name)]
    lanes = 16 if name == "avx512" else 8
    return [_built([*native, f"-DEAVES_LANES={lanes}", *_SANITIZED], cache / f"portable-{lanes}")]


def _built(compiler, folder):
    """The folder keeps each object until its source, a header or the compiler changes."""
    command = [*compiler, *build.FLAGS, "-O1", f"-I{build.SOURCES}"]
    sources = [*build.kernel_sources(), Path(__file__).with_suffix(".cc")]
    objects = {source: folder / f"{source.stem}-{build.fingerprint(command, [source])}.o" for source in sources}
    program = folder / f"driver-{build.fingerprint(command, sources)}"

    def make(file, *arguments):
        if not file.exists():
            build.run([*command, *arguments, "-o", file.with_suffix(".part")])
            file.with_suffix(".part").replace(file)

    folder.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: make(objects[source], "-c", source), sources))
        make(program, *objects.values())
        for old in set(folder.iterdir()) - {program, *objects.values()}:
            old.unlink()
    return program
