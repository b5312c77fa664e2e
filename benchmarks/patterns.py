"""What the decoder-layer pattern adds to the search on a GPT-2 decode step, in seconds of CPU time.

python benchmarks/patterns.py ZOO_FOLDER/gpt2_decode.onnx
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import eaves
from eaves.optimizer import Optimizer
from eaves.patterns import Pattern, load_patterns
from eaves.patterns.pattern import declaration_of
from tensor_ir.ops.call import NamedCall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--target", default="cpu")
    arguments = parser.parse_args()
    (required,) = load_patterns(Path(__file__).parents[1] / "examples" / "decoder_layer.py")
    optional = replace(declaration_of(required), required=False)
    variants = {
        "no pattern": [],
        "required": [required],
        "cheap, competing": [Pattern(replace(optional, cost=lambda **_: 1e-4))],
        "expensive, competing": [Pattern(replace(optional, cost=lambda **_: 1.0))],
        "refused by a guard": [Pattern(replace(optional, guard=lambda **_: False))],
    }
    for label, patterns in variants.items():
        optimizer = Optimizer(arguments.model, eaves.Options(target=arguments.target, patterns=patterns))
        start = time.process_time()
        graph = optimizer.search(optimizer.rules).graph
        calls = sum(isinstance(node.op, NamedCall) for node in graph.nodes)
        print(f"{label:21} {time.process_time() - start:5.2f} s, {calls} layers fused", flush=True)


if __name__ == "__main__":
    main()
