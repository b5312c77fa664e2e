import numpy as np
import onnx
import pytest

from tests.fuzz.check import check_padded, check_seeds, difference, reference
from tests.fuzz.graphs import PACK, random_case


@pytest.mark.parametrize("first", range(0, 4 * PACK, PACK))
def test_both_targets_match_onnx_runtime(first):
    findings = check_seeds(range(first, first + PACK))
    assert findings.faults == []
    assert len(findings.checked) == PACK
    assert findings.rules


@pytest.mark.parametrize("first", range(0, 4 * PACK, 2 * PACK))
def test_padding_changes_no_result(first):
    findings = check_padded(range(first, first + 2 * PACK))
    assert findings.faults == []
    assert len(findings.checked) > PACK // 2


def test_the_models_are_valid_repeatable_and_run_at_sizes_0_and_1():
    sizes = set()
    for case in map(random_case, range(200)):
        onnx.checker.check_model(case.model, full_check=True)
        assert case.model == random_case(case.seed).model
        runs = reference(case).runs
        assert len(runs) == len(case.feeds)
        sizes.update(size for feed, _ in runs[1:] for array in feed.values() for size in array.shape)
    assert {0, 1} <= sizes


@pytest.mark.parametrize("wrong", [[1.001, -np.inf], [1, -1e30], [np.nan, -np.inf], [[1, -np.inf]]])
def test_the_comparison_sees_a_difference(wrong):
    expected = {"y": np.float32([1, -np.inf])}
    assert difference(expected, expected, 1e-4) is None
    assert difference({"y": np.float32(wrong)}, expected, 1e-4)
