"""On a real device, where there is one."""

import numpy as np
import pytest

import eaves
from lowering.devices import attached_kind
from tests.eaves.models import assert_matches, layer, normal, reference
from tests.eaves.serving.models import CARRY, decoder, generate, original_session
from tests.eaves.targets.xla.attention import attention, attention_inputs
from tests.eaves.targets.xla.test_donation import aligned_zeros, cache_update, step


@pytest.mark.parametrize("target", ["cpu", "gpu", "tpu"])
def test_results_and_bundles_run_on_the_device(target, tmp_path):
    if not (kind := attached_kind(target)):
        pytest.skip(f"no {target} is attached")
    cases = [
        (layer(), {"x": normal(2, 64)}, []),
        (attention(np.float16, softmax="guarded"), attention_inputs(), []),
        (cache_update(), {"cache": aligned_zeros(), **step(3)}, ["cache"]),
    ]
    for model, inputs, donate in cases:
        result = eaves.optimize(model, target, sample_inputs=inputs, donate=donate)
        check = result.report.verification
        assert (check.status, check.ran_on, result.report.fallback) == ("passed", f"XLA on {kind}", None)
        (path,) = result.save(tmp_path / "model.eaves")
        program = eaves.load(path, trust=True)
        assert {device.device_kind for x in program.on_device(inputs).values() for device in x.devices()} == {kind}
        assert_matches(program(inputs), reference(model, inputs))


@pytest.mark.parametrize("target", ["cpu", "gpu", "tpu"])
def test_a_session_runs_on_the_device(target, tmp_path):
    if not attached_kind(target):
        pytest.skip(f"no {target} is attached")
    result = eaves.optimize(decoder(), target, dims={"batch": 2, "new": [1, 4], "past": [9]}, carry=CARRY, strict=True)
    session = eaves.load(result.save(tmp_path / "model.eaves")[0], trust=True).session()
    assert_matches(generate(session, [3, 2], 5), generate(original_session(2), [3, 2], 5))
