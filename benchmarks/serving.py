"""Requests of mixed shapes, and generated text, from a loaded bundle beside ONNX Runtime.

Usage: python benchmarks/serving.py ZOO [NAME...] [--runs N]

ZOO holds minilm.onnx from make_zoo.py, and the decoders from make_served.py. Each side plays the whole stream or
generation in turn. ONNX Runtime is handed its own cache back at each step, as its users do.
"""

import argparse
import gc
import time
import zipfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from tables import header, row

import eaves
from eaves.frontends.onnx_runtime import Session
from eaves.timing import time_alternately

REQUESTS, PROMPT, TOKENS = 200, 16, 128
CARRY = {"present.*": "past_key_values.*"}
ENCODER = {"dims": {"batch_size": "1..8", "sequence_length": "1..128"}}
DECODER = {"dims": {"batch": 1, "new": "1..64", "past": "0..511"}, "carry": CARRY}
MODELS = {"minilm": ENCODER, "gpt2_generate": DECODER, "smollm2_generate": DECODER}


def requests() -> list[dict[str, np.ndarray]]:
    rng, made = np.random.default_rng(0), []
    for _ in range(REQUESTS):
        ids = rng.integers(1996, 29611, (rng.integers(1, 9), rng.integers(1, 129)))
        made.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    return made


def generate(step: Callable) -> list[int]:
    ids, tokens, seen = np.random.default_rng(0).integers(100, 20000, (1, PROMPT)), [], 0
    for _ in range(TOKENS):
        positions, seen = np.arange(seen, seen + ids.size)[None], seen + ids.size
        logits = step({"input_ids": ids, "attention_mask": np.ones((1, seen), np.int64), "position_ids": positions})
        ids = logits["logits"][:, -1:].argmax(-1)
        tokens.append(ids.item())
    return tokens


def with_cache(runtime: Session, program: eaves.Program) -> Callable:
    carry = program.serving.carry
    types = {name: program.inputs[name].shape for name in carry.values()}
    past = {name: np.zeros((1, heads, 0, width), np.float32) for name, (_, heads, _, width) in types.items()}

    def step(inputs: dict) -> dict:
        outputs = runtime(inputs | past)
        past.update({name: outputs[output] for output, name in carry.items()})
        return outputs

    return step


def live_bytes() -> int:
    return sum(array.nbytes for array in jax.live_arrays())


def measure(model: Path, bundle: Path, runs: int, compilations: list[str]) -> None:
    start = time.perf_counter()
    eaves.optimize(model, strict=True, **MODELS[model.stem]).save(bundle)
    ready = time.perf_counter() - start
    gc.collect()
    others, start = live_bytes(), time.perf_counter()
    program = eaves.load(bundle)
    loaded, held = time.perf_counter() - start, live_bytes() - others
    runtime, before = Session(str(model), optimized=True), len(compilations)
    if program.serving.carry:
        sides = [lambda: generate(with_cache(runtime, program)), lambda: generate(program.session())]
        agreement = "same tokens" if sides[0]() == sides[1]() else "OTHER TOKENS"
    else:
        stream = requests()
        sides = [partial(lambda run: [run(x)["last_hidden_state"] for x in stream], run) for run in (runtime, program)]
        errors = (abs(a - b).max() / abs(a).max() for a, b in zip(sides[0](), sides[1](), strict=True))
        agreement = f"within {max(errors):.0e}"
    theirs, ours = (timing.median for timing in time_alternately(dict(enumerate(sides)), runs).values())
    with zipfile.ZipFile(bundle) as archive:
        native = sum(entry.file_size for entry in archive.infolist() if entry.filename.startswith("executable"))
    size = model.stat().st_size
    times = f"{ready:.0f}", f"{loaded:.1f}", f"{theirs:.2f}", f"{ours:.2f}", f"**{theirs / ours:.2f}**"
    sizes = (f"{count / size:.2f}" for count in (bundle.stat().st_size - native, held))
    row([model.stem, len(program.executables), *times, agreement, len(compilations) - before, *sizes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compilations.append(event) if "compile" in event else None
    )
    print(", ".join(f"{package} {version(package)}" for package in ("jax", "egglog", "onnxruntime")), end="\n\n")
    times = "Ready, s", "Load, s", "ONNX Runtime, s", "Eaves, s", "Speed-up"
    header("Model", "Buckets", *times, "Results", "Compiled in calls", "Bundle over file", "Weights held over file")
    for name in arguments.names:
        with TemporaryDirectory() as folder:
            measure(arguments.zoo / f"{name}.onnx", Path(folder, "model.eaves"), arguments.runs, compilations)


if __name__ == "__main__":
    main()
