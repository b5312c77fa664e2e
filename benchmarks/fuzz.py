"""Check a range of random graphs on both targets against ONNX Runtime.

Usage, from the repository's root: python -m benchmarks.fuzz FIRST STOP [--padded] [--thorough] [--save FOLDER]
"""

import argparse
import faulthandler
import os
import time
from pathlib import Path

import onnx

import eaves
import egraph.core.saturate
import egraph.extract.choose
from egraph.extract import extract
from tests.fuzz.check import check_padded, check_seeds
from tests.fuzz.graphs import PACK, random_case

SECONDS_PER_PACK = 1200
QUICK_XLA = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--padded", action="store_true", help="run graphs with symbolic dims in a padded bucket")
    parser.add_argument("--thorough", action="store_true", help="search and compile with full effort")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each failing model here")
    arguments = parser.parse_args()
    if not arguments.thorough:
        # Every graph in an e-graph must be right, so the time to find the best one and to tune its code is saved.
        egraph.extract.choose.extract = lambda problem, start, effort: extract(problem, start, effort=0)
        egraph.core.saturate.FREE_NODES, egraph.core.saturate.MAX_GROWTH = 200, 8
        os.environ.setdefault("XLA_FLAGS", QUICK_XLA)

    seeds = range(arguments.first, arguments.stop)
    checked, failed, unused = 0, set(), {rule.name for rule in eaves.rules()}
    for start in seeds[::PACK]:
        faulthandler.dump_traceback_later(SECONDS_PER_PACK, exit=True)
        findings = (check_padded if arguments.padded else check_seeds)(range(start, min(start + PACK, seeds.stop)))
        checked += len(findings.checked)
        unused -= findings.rules
        for seed, fault in findings.faults:
            failed.add(seed)
            print(f"seed {seed}: {fault!r}", flush=True)
            if arguments.save:
                arguments.save.mkdir(parents=True, exist_ok=True)
                onnx.save(random_case(seed, arguments.padded).model, arguments.save / f"{seed}.onnx")
    print(f"Rules in no result: {', '.join(sorted(unused)) or 'none'}")
    print(f"{time.process_time():.0f} s of CPU. A graph is skipped if ONNX Runtime cannot run it.")
    print("So is one without a symbolic dim.\n" * arguments.padded, end="")
    print(f"{checked - len(failed)} passed, {len(failed)} failed, {len(seeds) - checked} skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
