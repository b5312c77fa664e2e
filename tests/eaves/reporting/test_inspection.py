import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import eaves
from benchmarks.extraction import read_egraph
from eaves import patterns
from eaves.pipeline import Job
from eaves.verify.diagnosis import Probe
from egraph.core.rule import Family, Stage
from egraph.extract import extract
from lowering.to_jax import elementwise
from tensor_ir import build
from tests.eaves.models import normal, parse

TARGETS = pytest.mark.parametrize("target", ["cpu", "onnx"])
CARELESS = Family("careless", Stage.SCHEDULE)
GRAPHS = {"read.txt", "extracted.txt", "egraph.algebra.json", "egraph.schedule.json"}
LOOP = """(float[4] x) => (float[4] y) <int64 trips = {2}, bool go = {1}> {
    y = Loop<body = step (int64 i, bool more, float[4] s) => (bool again, float[4] next) {
        again = Identity(more)
        inner = Abs(s)
        next = Atan(inner)
    }>(trips, go, x)
}"""


@CARELESS.rule("(abs x)", exact=False, fires=lambda s: build.call("abs", s.x("a")))
def drop_abs(x):
    """abs(x) = x"""
    return x


def network(batch=1):
    """Only the second Abs reads negative values."""
    return parse(
        f"""(float[{batch},4,8,8] x) => (float[{batch},6,8,8] y) {{
            there = Transpose<perm = [0,2,3,1]>(x)
            back = Transpose<perm = [0,3,1,2]>(there)
            stem = Conv<pads = [1,1,1,1]>(back, w)
            scaled = Mul(stem, gain)
            positive = Relu(scaled)
            harmless = Abs(positive)
            mixed = Conv<pads = [1,1,1,1]>(harmless, v)
            size = Abs(mixed)
            y = Sin(size)
        }}""",
        w=normal(6, 4, 3, 3),
        gain=normal(6, 1, 1),
        v=normal(6, 6, 3, 3) / 30,
    )


def run_with(rule, model, target="onnx", dump=None, fall_back=True):
    job = Job(model, eaves.Options(target=target), dump=dump)
    job.rules = [*job.rules, rule]
    return job.run(fall_back=fall_back)


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump") / "new" / "folder"
    return folder, eaves.optimize(network(), dump=folder).report


def test_a_dump_holds_every_stage(dumped):
    folder, _ = dumped
    assert names(folder) == GRAPHS | {"stablehlo.mlir", "final.hlo"}
    read, extracted = ((folder / name).read_text() for name in ("read.txt", "extracted.txt"))
    assert "= transpose<perm=[0,2,3,1]>(%0) : float32[1,8,8,4]  # 'there'" in read
    assert "= mul(" in read and "= mul(" not in extracted
    assert "stablehlo.sine" in (folder / "stablehlo.mlir").read_text()
    assert (folder / "final.hlo").read_text().startswith("HloModule")


@pytest.mark.parametrize("stage", ["algebra", "schedule"])
def test_the_egraph_is_the_problem_that_was_solved(dumped, stage):
    path = dumped[0] / f"egraph.{stage}.json"
    data = json.loads(path.read_text())
    nodes = data["nodes"].values()
    assert all(child in data["nodes"] for node in nodes for child in node["children"])
    assert {node["eclass"] for node in nodes} == set(data["class_data"]) >= set(data["root_eclasses"])
    assert all(isinstance(text, str) for each in data["class_data"].values() for text in each.values())
    chosen = sum(node["cost"] for node in nodes if node["chosen"])
    assert extract(read_egraph(path)).cost == pytest.approx(chosen, rel=1e-3)


def test_rules_name_the_nodes_that_they_touched(dumped):
    report = dumped[1]
    assert set(report.rules) <= set(report.rule_sources)
    assert {"there", "back"} <= set(report.rule_sources["compose-transposes"])
    assert any({"stem", "scaled"} <= set(sources) for sources in report.rule_sources.values())
    everything = {name for sources in report.rule_sources.values() for name in sources}
    assert everything <= {node.output[0] for node in network().graph.node}


def test_a_rule_that_only_removes_nodes_is_listed_and_bystanders_are_not():
    model = parse("(float[2,3] x) => (float[2,3] y) { a = Sin(x) b = Transpose(a) c = Transpose(b) y = Cos(c) }")
    sources = eaves.optimize(model, "onnx").report.rule_sources
    assert {rule: sorted(nodes) for rule, nodes in sources.items()} == {"compose-transposes": ["b", "c"]}


def test_dynamic_dims_are_dumped(tmp_path):
    model = parse("(float[n,3] x) => (float[n,3] y) { y = Sin(x) }")
    eaves.optimize(model, input_shapes={"x": ("n", 3)}, dump=tmp_path)
    assert "tensor<?x3xf32>" in (tmp_path / "stablehlo.mlir").read_text()
    assert "sine" in (tmp_path / "final.hlo").read_text()


@TARGETS
def test_an_unsound_rule_is_named_with_the_first_value_that_it_breaks(target, tmp_path):
    fallback = run_with(drop_abs, network(), target, tmp_path).report.fallback
    assert "the first value that differs is that of node 'size'" in fallback
    assert "rule 'drop-abs' of family 'careless'" in fallback
    assert "abs(" in (tmp_path / "extracted.txt").read_text()
    assert "abs(" not in (tmp_path / "failed-1/extracted.txt").read_text()
    assert (tmp_path / "failed-1/diagnosis.txt").read_text().strip() in fallback


def test_the_dump_outlives_a_failure_and_the_next_one_clears_only_its_own(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(eaves.VerificationError, match=r"node 'size'.*'careless'"):
        run_with(drop_abs, network("n"), dump=tmp_path, fall_back=False)
    assert names(tmp_path / "failed-1") == GRAPHS - {"read.txt"} | {"onnx.txt", "diagnosis.txt"}
    eaves.optimize(network(), "onnx", dump=tmp_path)
    assert names(tmp_path) == GRAPHS | {"onnx.txt", "notes.txt"}


def test_a_fault_inside_a_loop_is_found(tmp_path):
    fallback = run_with(drop_abs, parse(LOOP), dump=tmp_path).report.fallback
    assert "node 'inner'" in fallback and "'careless'" in fallback
    assert "egraph.region1.schedule.json" in names(tmp_path)
    assert "region1 {" in (tmp_path / "read.txt").read_text()


def test_a_pattern_that_is_wrong_only_on_the_users_values_is_named():
    unclipped = patterns.rewrite(lambda x: patterns.minimum(x, 1e30), lambda x: x, name="unclipped")
    model = parse("(float[2] x) => (float[2] y) { clipped = Min(x, top) y = Neg(clipped) }", top=np.float32(1e30))
    report = eaves.optimize(model, "onnx", patterns=[unclipped], sample_inputs={"x": [1, 1e31]}).report
    assert "node 'clipped'" in report.fallback and "rule 'unclipped'" in report.fallback


def test_ops_that_numpy_lacks_do_not_stop_the_diagnosis():
    function = jax.jit(lambda x: jnp.abs(jnp.linalg.cholesky(x @ x.T + 9 * jnp.eye(3)) - 1))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct((3, 3), "float32"))
    assert "rule 'drop-abs'" in run_with(drop_abs, exported, "cpu").report.fallback


def test_a_diagnosis_that_fails_still_leaves_the_fallback(monkeypatch):
    monkeypatch.setattr(Probe, "values", lambda self, nodes: 1 / 0)
    report = run_with(drop_abs, network()).report
    assert report.verification.status == "passed"
    assert "could not all be compared (ZeroDivisionError" in report.fallback


def test_a_small_error_that_grows_later_is_traced_back():
    model = parse("(float[64] x) => (float[64] y) { a = Abs(x) b = Mul(a, big) y = Tanh(b) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(64), "big"))
    job = Job(model, eaves.Options(target="onnx", sample_inputs={"x": np.linspace(-2e-5, 1, 64)}))
    job.rules = [drop_abs]
    fallback = job.run().report.fallback
    assert "that of node 'y'" in fallback
    assert "rule 'drop-abs' of family 'careless' at node 'a'" in fallback


def test_a_wrong_lowering_is_told_from_a_wrong_rule(monkeypatch):
    @Family("sound").rule("(sqrt (mul x x))", exact=False, fires=lambda s: s.x("a"))
    def root_of_square(x):
        return build.call("abs", x)

    monkeypatch.setitem(elementwise.JAX_FUNCTIONS, "abs", lambda x: -x)
    model = parse("(float[64] x) => (float[64] y) { square = Mul(x, x) root = Sqrt(square) y = Atan(root) }")
    fallback = run_with(root_of_square, model, "cpu").report.fallback
    assert "node 'root'" in fallback
    assert "the target computes otherwise the abs that rule 'root-of-square' of family 'sound' built" in fallback


def test_a_dump_is_refused_where_it_cannot_go(tmp_path):
    onnx.save(network(), tmp_path / "read.txt", format="protobuf")
    with pytest.raises(eaves.InvalidOptionError, match="which is being read"):
        eaves.optimize(tmp_path / "read.txt", "onnx", dump=tmp_path)
    with pytest.raises(eaves.InvalidOptionError, match="cannot write"):
        eaves.optimize(network(), "onnx", dump=tmp_path / "read.txt")
    assert onnx.load(tmp_path / "read.txt", format="protobuf") == network()
