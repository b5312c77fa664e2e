"""The clock is supplied: each side's runs advance it by the seconds that a test gives."""

import weakref
from itertools import cycle

import pytest

import eaves
from eaves import timing
from eaves.frontends.onnx.source import OnnxSource
from eaves.frontends.onnx_runtime import NAME
from eaves.frontends.source import CannotRunError
from eaves.reporting import comparison
from eaves.targets.onnx.target import OnnxArtifact
from tests.eaves.models import layer, normal, parse, too_large


class Clock:
    def __init__(self, monkeypatch, original, optimized):
        self.now, self.calls, self.sessions = 0.0, [], []
        monkeypatch.setattr(timing, "perf_counter", lambda: self.now)
        monkeypatch.setattr(comparison, "MOST_RUNS", 15)
        for side, seconds in ((OnnxSource, original), (OnnxArtifact, optimized)):
            monkeypatch.setattr(side, "open", self._slowed(side, side.open, cycle(seconds)))

    def _slowed(self, side, real, seconds):
        def opened(owner, optimized=False, **more):
            session = real(owner, optimized=optimized, **more)
            self.sessions.append(weakref.ref(session))

            def run(inputs):
                self.calls.append(side)
                self.now += next(seconds)
                return session(inputs)

            return run if optimized else session

        return opened


@pytest.mark.parametrize(
    ("original", "optimized", "verdict"),
    [
        ([13e-4], [1e-3], f"1.30x as fast as {NAME}"),
        ([101e-5], [1e-3], f"No faster than {NAME}"),
        ([8e-4, 13e-4, 14e-4], [1e-3], f"No faster than {NAME}"),
        ([2e-3], [1e-3] * 10 + [9e-3], f"2.0x as fast as {NAME}"),
        ([1e-3], [2e-3], "Slower: keep the original"),
    ],
)
def test_the_verdict_follows_from_the_bounds(monkeypatch, original, optimized, verdict):
    clock = Clock(monkeypatch, original, optimized)
    report = eaves.optimize(layer(), "onnx").report
    timed = report.comparison
    assert (report.verdict, timed.against, timed.runs, timed.shapes) == (verdict, NAME, 15, {"x": [2, 64]})
    assert timed.low < timed.speedup == pytest.approx(timed.original_seconds / timed.optimized_seconds)
    assert timed.speedup < timed.high
    assert clock.calls[1:] == [OnnxSource, OnnxSource, OnnxArtifact, OnnxArtifact] * 15
    assert not any(session() for session in clock.sessions)


@pytest.mark.parametrize(("seconds", "runs"), [(0.1, 10), (3, 1)])
def test_a_slow_model_gets_fewer_runs(monkeypatch, seconds, runs):
    clock = Clock(monkeypatch, [seconds * 1.1], [seconds])
    timed = eaves.optimize(layer(), "onnx").report.comparison
    assert (timed.runs, timed.low > 1) == (runs, runs > 1)
    assert clock.now < 3 or len(clock.calls) == 5


def test_bench_compares_once(monkeypatch):
    clock = Clock(monkeypatch, [3e-3], [2e-3])
    measured = eaves.bench(layer(), "onnx", runs=3)
    assert measured.report.comparison.speedup == measured.speedups["onnxruntime"] == pytest.approx(1.5)
    assert len(clock.calls) == 2 + 3 * 4


def test_generated_sizes_are_owned_up_to():
    given, generated = (
        eaves.optimize(layer("batch"), "onnx", sample_inputs=inputs, verify=False).report.comparison
        for inputs in ({"x": normal(7, 64)}, {})
    )
    assert (given.shapes, given.generated_sizes) == ({"x": [7, 64]}, False)
    assert "generated sizes" in generated.evidence


def why_not(model, target="onnx", **options):
    report = eaves.optimize(model, target, **options).report
    assert (report.comparison, report.verdict) == (None, "Speed not measured")
    return " ".join(note for note in report.notes if "speed was not measured" in note)


def test_what_cannot_be_timed_gets_a_note(monkeypatch):
    unknown = parse("(float[2] x) => (float[2] y) { y = custom.Op(x) }")
    assert why_not(layer(), compare=False) == ""
    assert "not attached" in why_not(layer(), "gpu:l4", verify=False, input_shapes={"x": (2, 64)})
    assert all("cannot run the original" in why_not(unknown, verify=verify) for verify in (True, False))
    assert all("GiB at once" in why_not(too_large(), verify=verify) for verify in (True, False))
    clock = Clock(monkeypatch, [60], [60])
    assert "takes 60 s" in why_not(layer()) and len(clock.calls) == 1
    monkeypatch.setattr(comparison, "_MOST_WEIGHT_BYTES", 100)
    assert "two copies" in why_not(layer())


@pytest.mark.parametrize("verify", [True, False])
def test_an_endless_loop_is_not_timed(monkeypatch, verify):
    monkeypatch.setattr("eaves.verify.verifier.LOOP_SECONDS", 0.05)
    monkeypatch.setattr(comparison, "_SECONDS", 0.05)
    model = parse("""(float x) => (float y) <bool go = {1}> {
        y = Loop("", go, x) <body = step (int64 i, bool c, float v) => (bool again, float next) {
            next = Abs(v)
            again = Equal(next, next)
        }>
    }""")
    assert "had not ended" in why_not(model, verify=verify)


def test_a_bundle_holds_nothing_of_the_comparison(monkeypatch, tmp_path):
    def saved(**options):
        result = eaves.optimize(layer("batch"), input_shapes={"x": ("batch", 64)}, verify=False, **options)
        return result.save(tmp_path / "model.eaves")[0].read_bytes()

    def refuse(*_):
        raise CannotRunError("this time")

    measured = saved()
    monkeypatch.setattr(comparison, "original_call", refuse)
    assert measured == saved() == saved(compare=False)
