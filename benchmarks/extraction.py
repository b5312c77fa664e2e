"""Cost and CPU time of the extractor on a folder of e-graphs in extraction-gym's JSON format."""

import argparse
import json
import time
from pathlib import Path

from egraph.extract import ExtractionProblem, extract


def read_egraph(path: Path) -> ExtractionProblem:
    data = json.loads(path.read_bytes())
    nodes = data["nodes"]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(node["eclass"] for node in nodes.values()))}
    return ExtractionProblem(
        owners=[numbers[node["eclass"]] for node in nodes.values()],
        children=[tuple(numbers[nodes[child]["eclass"]] for child in node["children"]) for node in nodes.values()],
        costs=[node["cost"] for node in nodes.values()],
        roots=tuple(numbers[root] for root in data["root_eclasses"]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--effort", type=float, default=1.0)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.json"))
    if not paths:
        parser.error(f"no .json file in {arguments.folder}")
    print("| E-graph | Nodes | Cost | CPU seconds | Stop reason |\n|---|---|---|---|---|")
    for path in paths:
        problem = read_egraph(path)
        started = time.process_time()
        result = extract(problem, effort=arguments.effort)
        seconds = time.process_time() - started
        print(f"| {path.stem} | {len(problem.owners):,} | {result.cost:.5g} | {seconds:.1f} | {result.stop_reason} |")


if __name__ == "__main__":
    main()
