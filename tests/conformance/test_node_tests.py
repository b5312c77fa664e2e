"""A fixed sample of ONNX's node tests. `benchmarks/conformance.py` runs them all."""

import zlib
from collections import Counter, defaultdict

import pytest

from tensor_ir.errors import UnsupportedModelError
from tests.conformance.node_tests import all_cases, mismatch, outcome
from tests.eaves.frontends.onnx.reading import evaluated, read


def sample(one_in):
    return [case for name, case in all_cases().items() if zlib.crc32(name.encode()) % one_in == 0]


def test_every_op_means_what_the_standard_says():
    """Through the NumPy reference, which is quick enough for several tests of each op."""
    faults, refused = {}, 0
    by_op = defaultdict(list)
    for name, case in all_cases().items():
        if "_expanded" not in name:
            by_op[case.op].append(case)
    cases = [case for group in by_op.values() for case in group[:: len(group) // 6 + 1]]
    for case in cases:
        try:
            graph = read(case.model, constants=case.constants)
        except UnsupportedModelError:
            refused += 1
            continue
        faults[case.name] = mismatch(case, list(evaluated(graph, case.inputs).values()))
    assert {name: fault for name, fault in faults.items() if fault} == {}
    assert refused < len(cases) / 10


@pytest.mark.parametrize(("target", "excused"), [("cpu", {"refused", "as ONNX Runtime"}), ("onnx", {"no reference"})])
def test_a_sample_passes_through_the_whole_pipeline(target, excused, tmp_path):
    outcomes = {case.name: outcome(case, target, tmp_path) for case in sample(60)}
    assert {name: result for name, result in outcomes.items() if result[0] not in {"passed", *excused}} == {}
    counts = Counter(kind for kind, _ in outcomes.values())
    assert counts["passed"] >= 0.9 * (counts.total() - counts["no reference"]) > 0


def test_constant_int32_axes_of_a_pad_pass_the_checker(tmp_path):
    assert outcome(all_cases()["test_negative_pad_axes"], "onnx", tmp_path) == ("passed", "")
