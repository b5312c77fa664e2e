"""The process that compiles for a device that is not attached. It runs nothing."""

import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import export
from jax.errors import JaxRuntimeError
from jax.experimental import serialize_executable, topologies

from lowering.runtime.analysis import ExecutableStats


class Request(NamedTuple):
    exported: bytearray
    platform: str
    topology: dict[str, Any]
    donated: tuple[int, ...]
    options: dict[str, Any]


Answer: TypeAlias = tuple[bytes, str, str, ExecutableStats]
"""The executable, its text, the device's kind and what XLA says of it."""


def _compile(request: Request) -> Answer:
    exported = export.deserialize(request.exported)
    device: Any = topologies.get_topology_desc(platform=request.platform, **request.topology).devices[0]
    sharding = jax.sharding.SingleDeviceSharding(device)
    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in exported.in_avals]  # type: ignore[no-untyped-call]
    function = jax.jit(exported.call, donate_argnums=request.donated, out_shardings=sharding)
    compiled = function.lower(*arguments).compile(request.options or None)
    executable = serialize_executable.serialize(compiled)[0]
    return executable, compiled.as_text() or "", device.device_kind, ExecutableStats.of(compiled, request.platform)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(question: Path, answer: Path) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    result: Answer | str
    try:
        result = _compile(pickle.loads(question.read_bytes()))
    except JaxRuntimeError as error:
        result = str(error)
    answer.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
