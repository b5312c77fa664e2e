import gc
import itertools
import json
import zipfile

import jax
import numpy as np
import pytest

import eaves
from lowering.padding.values import Padder
from tests.eaves.bundle.test_bundle import edited, manifest_with
from tests.eaves.models import assert_matches, layer, normal, parse, reference
from tests.eaves.serving.models import encoder, ids

DIMS = {"batch": [1, 3], "seq": "1..40"}


@pytest.fixture(scope="module")
def result():
    return eaves.optimize(encoder(), dims=DIMS, strict=True)


@pytest.fixture(scope="module")
def bundle(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("ranges") / "model.eaves")[0]


def assert_serves(program, shapes=((1, 1), (1, 7), (2, 2), (3, 17), (2, 33), (3, 40))):
    for shape in shapes:
        assert_matches(program(ids(*shape)), reference(encoder(), ids(*shape)))


def test_any_size_in_the_ranges_runs_without_compiling(result, compiled):
    assert_serves(result.compile())
    assert result.compile().on_device(ids(2, 5))["tokens"].shape == (2, 5, 64)
    assert compiled() == 0
    assert (result.report.warnings, result.report.inputs) == ([], {"ids": "int64[batch,seq]"})


def spans(bucket):
    return [[int(end) for end in (text.split("..") * 2)[:2]] for text in bucket.values()]


def test_the_buckets_cover_the_ranges_once_and_are_verified_at_their_edges(result):
    served, verified = result.report.served, [sample["ids"] for sample in result.report.verification.samples]
    assert (served.ranges, served.growing) == ({"batch": "1..3", "seq": "1..40"}, [])
    sizes = [x for each in served.buckets for x in itertools.product(*(range(a, b + 1) for a, b in spans(each)))]
    assert sorted(sizes) == list(itertools.product(range(1, 4), range(1, 41)))
    assert 2 <= len(served.buckets) == len(result.compile().executables) <= 12
    for bucket in served.buckets:
        assert all(list(corner) in verified for corner in zip(*spans(bucket), strict=True))
    assert "compiled ahead for batch=1..3, seq=1..40" in result.report_html()


def test_a_call_takes_the_smallest_bucket_that_fits():
    program = eaves.optimize(layer("n"), dims={"n": [4, 16, 64]}, verify=False, compare=False).compile()
    for size, room in ((1, 4), (4, 4), (5, 16), (17, 64)):
        program({"x": normal(size, 64)})
        assert max(program.executables, key=lambda each: each.last_use).rooms[0] == (room, 64)


@pytest.mark.parametrize(("shape", "message"), [((4, 5), "'batch' is 4, .* takes 1..3"), ((1, 0), "'seq' is 0")])
def test_a_call_outside_the_ranges_is_refused(result, shape, message):
    with pytest.raises(eaves.InvalidInputError, match=message):
        result.compile()(ids(*shape))


@pytest.mark.parametrize("trust", [False, True])
def test_a_bundle_is_ready_once_it_is_loaded_and_holds_its_weights_once(bundle, trust, compiled, monkeypatch, tmp_path):
    monkeypatch.setenv("EAVES_CACHE_DIR", str(tmp_path))
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    program = eaves.load(bundle, trust=trust)
    weights = sum(len(x.raw_data) for x in encoder().graph.initializer)
    assert sum(array.nbytes for array in jax.live_arrays()) - before <= 1.1 * weights
    assert (compiled() == 0) == trust
    assert_serves(program)
    assert compiled() == 0
    with zipfile.ZipFile(bundle) as archive:
        assert sum(x.file_size for x in archive.infolist() if x.filename.startswith("weights/")) <= 1.15 * weights
    assert eaves.describe(bundle).details["ranges"] == "batch=1..3, seq=1..40"


@pytest.mark.parametrize(
    "fields",
    [
        {"ladders": {"other": [1, [4]]}},
        {"ladders": {"seq": [1, [8, 4]]}},
        {"buckets": [{"batch": [1, 1]}]},
        {"carry": {"pooled": "ids"}},
        {"carry": {"nothing": "ids"}},
    ],
)
def test_a_bundle_whose_buckets_do_not_fit_its_graph_is_damaged(bundle, fields, tmp_path):
    with pytest.raises(eaves.InvalidModelError, match="damaged"):
        eaves.load(edited(bundle, tmp_path, manifest_with(**fields)))


def test_the_same_options_give_the_same_bundle(bundle, tmp_path):
    again = eaves.optimize(encoder(), dims=json.loads(json.dumps(DIMS))).save(tmp_path / "again.eaves")[0]
    assert again.read_bytes() == bundle.read_bytes()


def test_a_dim_without_a_range_gets_growing_buckets():
    result = eaves.optimize(encoder(), dims={"batch": 1}, verify=False, compare=False)
    assert (result.report.served.growing, result.report.compilation.status) == (["seq"], "not_compiled")
    assert "dims says nothing of 'seq'" in result.report.warnings[0]
    assert_serves(result.compile(), [(1, length) for length in range(5, 33)])
    assert [each.rooms[0] for each in result.compile().executables] == [(1, 8), (1, 16), (1, 32)]


@pytest.mark.parametrize(
    ("options", "type_", "ranges"),
    [
        ({"input_shapes": {"ids": (2, "4..8")}}, "int64[2,seq]", {"seq": "4..8"}),
        ({"input_shapes": {"ids": (2, range(4, 9))}}, "int64[2,seq]", {"seq": "4..8"}),
        ({"input_shapes": {"ids": ("b", "s")}, "dims": {"b": 2, "s": [8]}}, "int64[2,s]", {"s": "1..8"}),
        ({"input_shapes": {"ids": (2, "s")}, "dims": {"seq": " 4 .. 8 "}}, "int64[2,s]", {"s": "4..8"}),
        ({"sample_inputs": ids(2, 5), "dims": {"seq": "4,8"}}, "int64[2,seq]", {"seq": "1..8"}),
        ({"dims": {"batch": "2", "seq": "5..5"}}, "int64[2,5]", None),
    ],
)
def test_ways_to_give_sizes(options, type_, ranges):
    report = eaves.optimize(encoder(), **options, strict=True, compare=False, effort="fast").report
    assert (report.inputs["ids"], report.served and report.served.ranges) == (type_, ranges)


def test_a_dim_without_a_name_takes_a_range():
    report = eaves.optimize(layer("?"), input_shapes={"x": ("2..3", 64)}, strict=True, compare=False).report
    assert report.served.ranges == {"x_dim0": "2..3"}
    assert eaves.optimize(layer("?"), dims={"x_dim0": 3}, compare=False).report.inputs == {"x": "float32[3,64]"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"sqe": 4}}, "dims: .*'sqe'.*Did you mean 'seq'"),
        *(({"dims": {"seq": x}}, "give a size, a range") for x in ("long", "8..4", "1..", -1, 1.5, True, [1, "2..3"])),
        ({"dims": {"seq": []}}, "from 1 to 64 sizes"),
        ({"dims": {"seq": list(range(1, 10)), "batch": list(range(1, 10))}}, "81 buckets"),
        *(({"input_shapes": {"ids": (1, x)}}, "as in '1..512'") for x in ("1-512", "1...512", "..512", "1:512")),
        ({"dims": {"seq": "1..8"}, "input_shapes": {"ids": (1, 4)}}, "'seq' is given both as 1..8 and"),
        ({"dims": {"seq": "1..4"}, "sample_inputs": ids(1, 5)}, "sample_inputs: dim 'seq' is 5, outside"),
        ({"dims": {"batch": 1, "seq": "1..41"}}, "dims: the model cannot run at seq=41.*runs at seq=1..40"),
        ({"dims": {"batch": 1, "seq": "50..60"}}, "dims: the model cannot run at seq=60"),
        ({"dims": {"batch": 1, "seq": 41}}, "dims: the model cannot run at these sizes"),
        ({"input_shapes": {"ids": (1, 41)}}, "input_shapes: the model cannot run at these sizes"),
        ({"input_shapes": {"ids": (1, 41)}, "target": "onnx"}, "input_shapes: the model cannot run at these sizes"),
    ],
)
def test_sizes_that_do_not_fit_are_blamed_on_the_option(options, message):
    with pytest.raises(eaves.InvalidOptionError, match=message):
        eaves.optimize(encoder(), **options)


def test_a_model_that_fits_no_size_is_still_the_file_s_fault():
    model = parse("(float[n,3] x) => (float[n,2] y) { y = MatMul(x, w) }", w=normal(4, 2))
    with pytest.raises(eaves.InvalidModelError):
        eaves.optimize(model, dims={"n": 2})


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_a_dim_of_0_gets_a_warning_and_no_verdict(target):
    report = eaves.optimize(layer("n"), target, input_shapes={"x": (0, 64)}).report
    assert (report.verification.status, report.comparison) == ("unchecked", None)
    assert "a dim of 0 makes these inputs empty: 'x'" in report.warnings[0]


def test_a_model_that_takes_only_multiples_is_verified_at_those():
    model = parse("(float[n] x) => (float[m,4] y) { y = Reshape(x, shape) }", shape=np.array([-1, 4]))
    result = eaves.optimize(model, dims={"n": "1..50"}, strict=True, compare=False)
    assert {4, 48} <= {sample["x"][0] for sample in result.report.verification.samples}
    with pytest.raises(eaves.InvalidInputError, match="cannot run at n=10"):
        result.compile()({"x": normal(10)})


def test_an_op_that_cannot_ignore_padding_is_named_and_a_list_is_still_compiled_ahead(compiled):
    model = parse("(float[1,n,2] x) => (float[1,n,2] y) { [spectrum] y = DFT<axis = 1>(x) }", opset=17)
    result = eaves.optimize(model, dims={"n": [4, 8]}, verify=False, compare=False)
    assert (result.report.served.exact_because, result.report.served.buckets) == (
        "fourier (node 'spectrum')",
        [{"n": "4"}, {"n": "8"}],
    )
    assert "fourier (node 'spectrum') cannot ignore padding" in result.report.warnings[0]
    for size, count in ((8, 0), (7, 1), (7, 0)):
        compiled()
        assert_matches(result.compile()({"x": normal(1, size, 2)}), reference(model, {"x": normal(1, size, 2)}))
        assert compiled() == count


def test_padding_that_showed_would_fail_verification(monkeypatch):
    monkeypatch.setattr(Padder, "masked", lambda self, x, axes, fill: x)
    with pytest.raises(eaves.VerificationError):
        eaves.optimize(encoder(), dims={"batch": 1, "seq": [8]})


def test_a_bucket_that_the_original_never_ran_in_is_unchecked():
    model = parse(
        """(float[n] x) => (float[n] y) {
            n = Size(x) places = Range(zero, n, one) t = Gather(table, places) y = Add(x, t)
        }""",
        zero=np.array(0),
        one=np.array(1),
        table=normal(6),
    )
    report = eaves.optimize(model, dims={"n": [8, 10]}, compare=False).report
    assert report.verification.status == "unchecked"
    assert "no size of these buckets: n=9..10" in report.verification.reason


def test_target_onnx_is_verified_across_the_ranges_and_stays_dynamic():
    report = eaves.optimize(encoder(), "onnx", dims={"batch": 2, "seq": "3..40"}, strict=True).report
    assert (report.inputs, report.served) == ({"ids": "int64[2,seq]"}, None)
    assert {3, 40} <= {sample["ids"][1] for sample in report.verification.samples}


def test_bench_times_a_stream_of_a_model_and_of_its_bundle(bundle):
    measured = eaves.bench(layer("n"), dims={"n": "1..9"}, requests=3, runs=1)
    assert (measured.workload, list(measured.timings)) == (
        "3 requests with n=1..9",
        ["onnxruntime", "plain_xla", "eaves"],
    )
    assert list(eaves.bench(bundle, against=encoder(), requests=3, runs=1).speedups) == ["onnxruntime"]
    alone = eaves.bench(bundle, sample_inputs=ids(2, 9), runs=1)
    assert (list(alone.timings), alone.shapes, alone.report) == (["eaves"], {"ids": [2, 9]}, None)
    with pytest.raises(eaves.InvalidOptionError, match="already optimized: leave out 'dims'"):
        eaves.bench(bundle, dims=DIMS)
    with pytest.raises(eaves.InvalidOptionError, match="requests draws its sizes from ranges"):
        eaves.bench(layer(), requests=3)


def test_a_length_that_tracing_fixed_is_not_taken_for_a_range():
    model = parse("(float[n,2] x) => (float[7,2] y) { y = Reshape(x, shape) }", shape=np.array([7, 2]))
    with pytest.raises(eaves.InvalidOptionError, match=r"cannot run at n=11.* It runs at n=7\."):
        eaves.optimize(model, dims={"n": "1..11"})
