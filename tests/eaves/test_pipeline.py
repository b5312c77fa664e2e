import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import eaves
from eaves.targets import TARGETS
from eaves.targets.xla import artifact
from tests.eaves.models import assert_matches, layer, normal, parse, reference

FEEDABLE = "(float[3] x, float[3] k = {1, 2, 3}) => (float[3] y) { y = Mul(x, k) }"


@pytest.fixture(scope="module")
def result():
    return eaves.optimize(layer())


def test_the_program_matches_the_model(result):
    inputs = {"x": normal(2, 64)}
    assert_matches(result.compile()(inputs), reference(layer(), inputs))


def test_the_report_is_its_json(result):
    report = result.report
    data = json.loads(report.model_dump_json(), parse_constant=pytest.fail)
    assert dict(report) == data == json.loads(json.dumps({**report}))
    assert report["verification"]["status"] == report.verification.status == "passed"
    assert report.verification.max_error < 1e-5
    assert report.before.ops == {"transpose": 2, "dot": 1, "tanh": 1}
    assert report.after.nodes == sum(report.after.ops.values()) < 4
    assert (report.compilation.status, report.compilation.device_kind) == ("compiled", "cpu")
    assert report["weights"] == {"before_bytes": 8192, "after_bytes": 8192, "budget_bytes": 12288 + 16384}
    assert {"read", "search", "compile", "verify", "total"} <= set(report.timings)
    assert (report.fallback, report.warnings, report.notes) == (None, [], [])


def test_an_onnx_report_counts_onnx_nodes():
    report = eaves.optimize(layer(), "onnx").report
    assert (report.before.nodes, report.after.ops) == (4, {"MatMul": 1, "Tanh": 1})
    assert report.compilation.status == "not_compiled"


def test_skipping_every_family_changes_nothing():
    report = eaves.optimize(layer(), skip_rules={rule.family for rule in eaves.rules()}).report
    assert report.after.ops == report.before.ops
    assert report.rules == {}


def test_progress_names_the_stages():
    stages = []
    report = eaves.optimize(layer(), verify=False, progress=stages.append).report
    assert (stages[:2], stages[-1]) == (["read", "search"], "compare")
    assert report.verification.status == "skipped"


def test_a_feedable_initializer_gets_a_note_and_both_checks():
    report = eaves.optimize(parse(FEEDABLE)).report
    assert "'k'" in report.notes[0] and "constants" in report.notes[0]
    assert report.verification.samples == [{"x": [3]}, {"x": [3], "k": [3]}]


@pytest.mark.parametrize(("target", "suffix"), [("cpu", ".eaves"), ("cpu", ".mlirbc"), ("onnx", ".onnx")])
def test_the_same_job_gives_the_same_bytes(target, suffix, tmp_path):
    first, second = (eaves.optimize(layer(), target).save(tmp_path / f"{name}{suffix}")[0] for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_saving_under_a_wrong_name_is_refused(result, tmp_path):
    with pytest.raises(eaves.InvalidOptionError, match="needs target 'onnx'"):
        result.save(tmp_path / "model.onnx")
    with pytest.raises(eaves.InvalidOptionError, match="cannot write"):
        result.save(tmp_path / "missing" / "model.eaves")
    assert list(tmp_path.iterdir()) == []


def test_a_failed_save_keeps_the_old_file(result, tmp_path, monkeypatch):
    def fill_the_disk(file, *_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(artifact, "write_bundle", fill_the_disk)
    (path := tmp_path / "model.eaves").write_bytes(b"old")
    with pytest.raises(eaves.InvalidOptionError, match="No space"):
        result.save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_each_target_refuses_what_only_the_other_gives(result):
    with pytest.raises(eaves.InvalidOptionError, match="optimize for target 'onnx'"):
        result.to_onnx()
    with pytest.raises(eaves.InvalidOptionError, match="not a program"):
        eaves.optimize(layer(), "onnx").compile()


def test_describe(result, tmp_path):
    (tmp_path / "model.onnx").write_bytes(layer("batch").SerializeToString())
    model, bundle = map(eaves.describe, [tmp_path / "model.onnx", *result.save(tmp_path / "model.eaves")])
    assert (model.format, model.inputs, model.nodes) == ("onnx", {"x": "float32[batch,64]"}, 4)
    assert (bundle.format, bundle.outputs, bundle.ops) == ("eaves", {"y": "float32[2,32]"}, result.report.after.ops)
    assert model.weight_bytes == bundle.weight_bytes == 8192
    assert bundle.report["verification"]["status"] == "passed"


def test_listings():
    assert [target.name for target in eaves.targets()] == list(TARGETS)
    assert {"transpose", "reshape", "layout", "fusion", "algorithm"} <= {rule.family for rule in eaves.rules()}


@pytest.mark.parametrize(("target", "others"), [("cpu", ["onnxruntime", "plain_xla"]), ("onnx", ["onnxruntime"])])
def test_bench_times_each_contender(target, others):
    measured = eaves.bench(layer(), target, runs=3)
    assert (list(measured.timings), list(measured.speedups)) == ([*others, "eaves"], others)
    assert all(each.runs == 3 and each.low <= each.median <= each.high for each in measured.timings.values())


def test_running_a_bundle_needs_no_optimizer_and_changes_no_jax_setting(result, tmp_path):
    script = """
import sys, eaves
assert "jax" not in sys.modules
import jax, numpy
before = dict(jax.config.values)
eaves.load(sys.argv[1])({"x": numpy.ones((2, 64), "f")})
assert before.items() <= jax.config.values.items()
print(sorted({"egglog", "egraph", "onnx", "onnx_ir", "onnxruntime", "service"} & set(sys.modules)))
"""
    command = [sys.executable, "-c", script, *result.save(tmp_path / "model.eaves")]
    assert subprocess.check_output(command, cwd=Path(eaves.__file__).parents[1], text=True).strip() == "[]"


def test_onnx_to_onnx_needs_no_jax(tmp_path):
    script = "import sys, eaves; eaves.optimize(sys.argv[1], 'onnx').save(sys.argv[2]); print('jax' in sys.modules)"
    (tmp_path / "in.onnx").write_bytes(layer().SerializeToString())
    command = [sys.executable, "-c", script, tmp_path / "in.onnx", tmp_path / "out.onnx"]
    assert subprocess.check_output(command, cwd=Path(eaves.__file__).parents[1], text=True).strip() == "False"


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        ("onnx", "out.onnx", {}),
        ("onnx", "out.onnx", {"skip_rules": sorted({rule.family for rule in eaves.rules()})}),
        ("cpu", "out.eaves", {}),
        ("gpu:a100", "out.mlirbc", {"input_shapes": {"x": ("n", 64)}}),
    ],
)
def test_what_is_saved_is_what_was_verified(target, name, options, external, tmp_path):
    source = model = layer("n" if "input_shapes" in options else "2")
    if external:
        onnx.save(model, source := tmp_path / "in.onnx", save_as_external_data=True, location="in.data")
    result = eaves.optimize(source, target, **options)
    verified = result.save(tmp_path / name)[0].read_bytes()
    model.graph.initializer[0].raw_data = bytes(64 * 32 * 4)
    (tmp_path / "in.data").write_bytes(bytes(64 * 32 * 4))
    assert result.save(tmp_path / name)[0].read_bytes() == verified
    assert target != "onnx" or result.to_onnx().SerializeToString() == verified
