"""Damaged files through Eaves, under caps on memory and time. Anything but a result or a refusal is a fault.

Usage, from the repository's root: python -m tests.fuzz.mutants KIND FIRST STOP [--save FOLDER]
"""

import argparse
import faulthandler
import random
import resource
import traceback
from collections import Counter
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from starlette.exceptions import HTTPException

import eaves
from eaves.verify import verifier
from service.jobs.unpack import unpack_model
from tensor_ir.ops.control import While
from tests.conformance.node_tests import all_cases
from tests.eaves.models import layer
from tests.fuzz import damage

MEMORY_BYTES = 4 << 30
SECONDS_PER_FILE = 120
DATA = Path(__file__).parents[1] / "data"
SMALL_BYTES = 3000


@cache
def models():
    texts = sorted(path for path in DATA.glob("*/*.onnxtxt") if path.stat().st_size < SMALL_BYTES)
    return [onnx.parser.parse_model(path.read_text()).SerializeToString() for path in texts]


@cache
def operator_models():
    """ONNX's node tests, with the operands that decide a shape stored in the model."""
    found = []
    for case in all_cases().values():
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        inputs = [value for value in case.model.graph.input if value.name not in case.constants]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in case.constants.items())
        found += [model.SerializeToString()] * (model.ByteSize() < SMALL_BYTES)
    return found


@cache
def modules():
    """As text, as bytecode and as `jax.export` serializes it."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_traceback_in_locations_limit", 0)  # The checkout's path would move every seed's damage.

    def function(x, ids):
        hidden = jax.nn.softmax(jnp.pad(x, 1)[1:, ::2] @ np.linspace(0, 1, 20, dtype=np.float32).reshape(5, 4))
        total, rows = jax.lax.scan(lambda total, row: (total + row, row * total), hidden[0], hidden)
        return jax.lax.cond(total[0] > 1, jnp.sort, jnp.cumsum, total), rows.T[ids]

    exported = jax.export.export(jax.jit(function))(np.zeros((3, 8), np.float32), np.zeros(2, np.int32))
    return exported.mlir_module().encode(), exported.mlir_module_serialized, bytes(exported.serialize())


@cache
def zip_of_model():
    with TemporaryDirectory() as folder:
        onnx.save(layer(), Path(folder, "m.onnx"), save_as_external_data=True, location="m.data")
        return damage.zipped({path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())})


@cache
def bundles():
    names = ["loop_captures_outer_value", "batchnorm_into_grouped_convtranspose", "slice_chain_with_steps"]
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.eaves") for name in names]
        for name, path in zip(names, paths, strict=True):
            eaves.optimize(DATA / "traps" / f"{name}.onnxtxt", verify=False, compare=False).save(path)
        return [path.read_bytes() for path in (DATA / "format_1.eaves", *paths)]


def mutant(kind, draw):
    """A file's name and its content."""
    blind = draw.random() < 0.25
    if kind in ("onnx", "operator"):
        data = draw.choice(models() if kind == "onnx" else operator_models())
        return "m.onnx", (damage.of_bytes if blind else damage.of_onnx)(data, draw)
    if kind == "stablehlo":
        name, data = draw.choice(list(zip(("m.mlir", "m.mlirbc", "m.jaxexport"), modules(), strict=True)))
        return (name, damage.of_bytes(data, draw)) if blind else ("m.mlir", damage.of_text(modules()[0], draw))
    name, data = ("m.zip", zip_of_model()) if kind == "zip" else ("m.eaves", draw.choice(bundles()))
    return name, (damage.of_bytes if blind else damage.of_member)(data, draw)


def use(path, draw):
    if path.suffix == ".eaves":
        eaves.describe(path)
        program = eaves.load(path)
        # A bundle may loop for ever, as its model may.
        if not any(isinstance(node.op, While) for node in program.graph.all_nodes()):
            shapes = {
                name: [dim if isinstance(dim, int) else 2 for dim in t.shape] for name, t in program.inputs.items()
            }
            if all(np.prod(shape, dtype=float) < 1e6 for shape in shapes.values()):
                program({name: np.zeros(shape, program.inputs[name].dtype) for name, shape in shapes.items()})
        return
    if path.suffix == ".zip":
        path = unpack_model(path, path.parent / "unpacked", 1 << 20)
    eaves.describe(path)
    target, suffix = draw.choice(
        [("cpu", ".eaves"), ("onnx", ".onnx")] if path.suffix == ".onnx" else [("cpu", ".eaves")]
    )
    eaves.optimize(path, target, trust=False, compare=False).save(path.with_name(f"out{suffix}"))


def outcome(kind, seed, keep):
    draw = random.Random(f"{kind} {seed}")
    name, data = mutant(kind, draw)
    if keep:
        (keep / f"{seed}-{name}").write_bytes(data)
    with TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        try:
            use(Path(folder, name), draw)
        except (eaves.EavesError, HTTPException):
            return "refused"
        except Exception:
            print(traceback.format_exc(-4))
            return "fault"
    return "done"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["onnx", "operator", "stablehlo", "zip", "bundle"])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each damaged file here")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.enable()
    verifier.LOOP_SECONDS = 1
    counts = Counter()
    for seed in range(arguments.first, arguments.stop):
        print(f"seed {seed}", end=": ", flush=True)  # First, so that a crash names it.
        faulthandler.dump_traceback_later(SECONDS_PER_FILE, exit=True)
        counts[found := outcome(arguments.kind, seed, arguments.save)] += 1
        print(found, flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(f"{counts['done']} done, {counts['refused']} refused, {counts['fault']} faults")
    return int(counts["fault"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
