"""XLA's own compilers, without the hardware. Each test needs the extra that its name starts with."""

import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eaves
from lowering.devices import attached_kind, compiler_version
from tests.eaves.models import layer, parse
from tests.eaves.serving.models import CARRY, HEADS, decoder
from tests.eaves.targets.xla.attention import attention
from tests.eaves.targets.xla.test_donation import cache_update


@pytest.fixture(autouse=True)
def _extra(request):
    platform = request.node.name.split("_")[1]
    if not compiler_version(platform):
        required = platform in os.environ.get("EXTRAS", "").split(",")  # What make was told to install.
        (pytest.fail if required else pytest.skip)(f"the {platform} extra is not installed")
    if attached_kind(platform):
        pytest.skip(f"a {platform} is attached")


def check_bundle(result, path, kind):
    built = result.report.compilation
    assert (built.status, built.device_kind, built.ahead_of_time) == ("compiled", kind, True)
    assert (result.report.verification.status, result.report.verification.ran_on) == ("passed", "XLA on cpu")
    assert "ahead of time" in " ".join(result.report.notes)
    assert not result.report.warnings
    result.save(path)
    with zipfile.ZipFile(path) as bundle:
        assert json.loads(bundle.read("manifest.json"))["executable"]["platform"].endswith(kind)
        assert bundle.getinfo("executable.bin").file_size > 1000
    with pytest.raises(eaves.UnsupportedModelError, match="none is attached"):
        eaves.load(path, trust=True)


def test_tpu_compiles_in_two_processes_at_once(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        full, narrow = pool.map(
            lambda passes: eaves.optimize(layer(), "tpu", precision=passes, effort="fast"), ["float32", "bfloat16"]
        )
    check_bundle(full, tmp_path / "model.eaves", "TPU v5 lite")
    assert full.report.compilation.estimated_cycles > 0
    assert full.report.compilation.argument_bytes >= 64 * 32 * 4
    assert "operand_precision={highest,highest}" in full.artifact.compiled_text()
    assert "operand_precision" not in narrow.artifact.compiled_text()


def test_tpu_updates_a_donated_cache_in_place():
    built = eaves.optimize(cache_update(), "tpu:v4", donate="cache", effort="fast").report.compilation
    assert built.device_kind == "TPU v4"
    assert built.aliased_bytes >= 256 * 64 * 4


def test_tpu_warns_of_a_model_that_exceeds_its_memory():
    model = parse("(float[80000,80000] x) => (float[80000,80000] y) { y = Neg(x) }")
    report = eaves.optimize(model, "tpu:v5e", verify=False).report
    assert "memory" in report.warnings[0]


def test_tpu_leaves_dynamic_dims_uncompiled():
    built = eaves.optimize(layer("n"), "tpu:v5e", input_shapes={"x": ["n", 64]}, verify=False).report.compilation
    assert built.status == "not_compiled"
    assert "input_shapes" in built.reason


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3"),
        ("gpu:a100", "NVIDIA A100-SXM4-80GB"),
        ("gpu:h200", "NVIDIA H200"),
        ("gpu:l4", "NVIDIA L4"),
    ],
)
def test_gpu_compiles(target, kind, tmp_path):
    check_bundle(eaves.optimize(layer(), target), tmp_path / "model.eaves", kind)


@pytest.mark.parametrize(
    ("precision", "passes"), [("float32", '["HIGHEST","HIGHEST"]'), ("tf32", '["HIGH","HIGH"]'), ("bfloat16", "bf16")]
)
def test_gpu_keeps_float32_unless_told(precision, passes):
    assert passes in eaves.optimize(layer("256"), "gpu", precision=precision, verify=False).artifact.compiled_text()


@pytest.mark.parametrize(("dtype", "mask"), [(np.float16, "none"), (np.float16, "added"), (np.float32, "added")])
def test_gpu_runs_half_precision_attention_through_cudnn(dtype, mask):
    result = eaves.optimize(attention(dtype, mask), "gpu:h100")
    assert result.report.verification.status == "passed"
    # JAX 0.12 does not compile such a call without the card.
    told = result.artifact.compiled_text() or result.report.compilation.reason
    assert ("__cudnn$fmha" in told or "cuDNN's attention" in told) == (dtype == np.float16)


def test_gpu_updates_a_donated_cache_in_place():
    assert eaves.optimize(cache_update(), "gpu", donate="cache").report.compilation.aliased_bytes == 256 * 64 * 4


def test_gpu_keeps_an_epsilon_and_a_division():
    model = parse("""(float[64] x) => (float[64] y) <float one = {1}, float eps = {1e-8}, float width = {41}> {
        rest = Sub(one, x) safe = Add(rest, eps) quotient = Div(safe, width) y = Floor(quotient) }""")
    text = eaves.optimize(model, "gpu:h100", verify=False).artifact.compiled_text()
    assert "constant(1e-08)" in text
    assert " divide(" in text


def check_buckets(target, path):
    result = eaves.optimize(decoder(), target, dims={"batch": 2, "new": [1, 4], "past": [60]}, carry=CARRY, strict=True)
    assert (result.report.compilation.ahead_of_time, result.report.warnings) == (True, [])
    assert result.report.compilation.aliased_bytes >= 2 * (2 * HEADS * 64 * 16 * 4)
    with zipfile.ZipFile(result.save(path)[0]) as bundle:
        assert sum(name.startswith("executables/") for name in bundle.namelist()) == 2


def test_gpu_compiles_each_bucket_with_its_cache_in_place(tmp_path):
    check_buckets("gpu:h100", tmp_path / "model.eaves")


def test_tpu_compiles_each_bucket_with_its_cache_in_place(tmp_path):
    check_buckets("tpu:v5e", tmp_path / "model.eaves")
