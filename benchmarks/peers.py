"""Target onnx against onnxsim and onnxslim on the zoo: nodes, file size, and speed under ONNX Runtime.

Usage: python benchmarks/peers.py ZOO WORK [NAME...] [--seconds S] [--reuse] [--one-thread]

ZOO is the folder that make_zoo.py filled, and WORK takes the optimized models. The peers' are made once and kept.
Dynamic axes stay dynamic. Each figure is compared with whichever peer is better at it on that model.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir

import eaves
from eaves.frontends.onnx.declared import count_ops
from eaves.frontends.onnx_runtime import onnxruntime, timing_options  # Imported there with its telemetry off.

_MIN_ROUNDS = 12


def with_onnxsim(source: Path, target: Path) -> None:
    import onnxsim

    onnx.save(onnxsim.simplify(onnx.load(source))[0], target)


def with_onnxslim(source: Path, target: Path) -> None:
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), target)


def with_eaves(source: Path, target: Path) -> None:
    result = eaves.optimize(source, target="onnx", compare=False)
    if result.report.fallback or result.report.verification.status != "passed":
        raise SystemExit(f"{source.name}: {result.report.fallback or result.report.warnings}")
    result.save(target)


PEERS: dict[str, Callable[[Path, Path], None]] = {"onnxsim": with_onnxsim, "onnxslim": with_onnxslim}


@dataclass(frozen=True)
class Row:
    name: str
    nodes: dict[str, int]
    rounds: dict[str, list[float]]
    growth: float

    @property
    def node_ratio(self) -> float:
        return self.nodes["eaves"] / min(self.nodes[peer] for peer in PEERS)

    @property
    def speed(self) -> float:
        """Ratios are taken within each round, so that a burst of noise slows both sides of one."""
        ours = np.array(self.rounds["eaves"])
        return min(float(np.median(self.rounds[peer] / ours)) for peer in PEERS)

    def __str__(self) -> str:
        nodes = " / ".join(map(str, self.nodes.values()))
        times = " / ".join(f"{1e3 * statistics.median(each):.1f}" for each in self.rounds.values())
        return f"| {self.name} | {nodes} | {self.node_ratio:.2f} | {times} | {self.speed:.3f} | {self.growth:.3f} |"


def timed(files: dict[str, Path], inputs: dict[str, np.ndarray], args: argparse.Namespace) -> dict[str, list[float]]:
    """The runs are interleaved, in every order. The first round warms them up, and does not count."""
    options = timing_options()
    options.intra_op_num_threads = int(args.one_thread)
    clock = time.thread_time if args.one_thread else time.perf_counter
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in files.items()}
    rounds: dict[str, list[float]] = {name: [] for name in files}
    deadline = time.perf_counter() + args.seconds
    orders = itertools.cycle(itertools.permutations(files))
    while len(rounds["eaves"]) <= _MIN_ROUNDS or time.perf_counter() < deadline:
        for name in next(orders):
            start = clock()
            sessions[name].run(None, inputs)
            rounds[name].append(clock() - start)
    return {name: seconds[1:] for name, seconds in rounds.items()}


def measure(source: Path, args: argparse.Namespace) -> Row:
    files = {}
    for name, optimize in {**PEERS, "eaves": with_eaves}.items():
        files[name] = args.work / f"{source.stem}.{name}.onnx"
        if not files[name].exists() or (name not in PEERS and not args.reuse):
            optimize(source, files[name])
    nodes = {name: sum(count_ops(onnx_ir.load(path)).values()) for name, path in {"original": source, **files}.items()}
    rounds = timed(files, dict(np.load(source.with_suffix(".inputs.npz"))), args)
    return Row(source.stem, nodes, rounds, files["eaves"].stat().st_size / source.stat().st_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", help="the models to measure (default: all)")
    parser.add_argument("--seconds", type=float, default=60, help="how long to time each model")
    parser.add_argument("--reuse", action="store_true", help="keep Eaves's earlier outputs too")
    parser.add_argument("--one-thread", action="store_true", help="time one thread's CPU time, for a busy machine")
    args = parser.parse_args()
    sources = [args.zoo / f"{name}.onnx" for name in args.names] or sorted(args.zoo.glob("*.onnx"))
    if not sources:
        parser.error(f"{args.zoo} holds no models; make_zoo.py builds them")
    args.work.mkdir(parents=True, exist_ok=True)
    order = " / ".join([*PEERS, "eaves"])
    print(f"| Model | Nodes: original / {order} | vs. peer | Milliseconds: {order} | Speed | File size |")
    print("|---" * 6 + "|")
    rows = []
    for source in sources:
        rows.append(measure(source, args))
        print(rows[-1], flush=True)
    nodes, speed = map(statistics.geometric_mean, zip(*((row.node_ratio, row.speed) for row in rows), strict=True))
    print(f"| Geometric mean | | {nodes:.2f} | | {speed:.3f} | at most {max(row.growth for row in rows):.3f} |")


if __name__ == "__main__":
    main()
