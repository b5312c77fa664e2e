"""Optimize a random model for both targets, with no fallback, and compare with ONNX Runtime."""

import random
import traceback
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from unittest.mock import patch

import numpy as np
import onnx
import onnx_ir

from eaves import Options
from eaves.frontends.onnx.load import load_onnx
from eaves.frontends.onnx_interpreter import Interpreter
from eaves.frontends.onnx_runtime import Session
from eaves.frontends.source import CannotRunError, OnnxNodes
from eaves.pipeline import Job
from eaves.verify.compare import Comparison
from eaves.verify.precision import decided_outputs
from eaves.verify.saturating import beyond_rounding, saturating_inputs
from lowering.runtime.buffers import corner
from lowering.runtime.program import Program
from tensor_ir.sizes.ranges import Span
from tensor_ir.sizes.serving import Bucket, Serving
from tests.fuzz.draft import FLOAT16, FLOAT32, FLOAT64
from tests.fuzz.graphs import PACK, Case, random_case

TOLERANCES = {FLOAT16: 1e-2, FLOAT32: 1e-4, FLOAT64: 1e-9}
"""As a share of an output's largest finite value."""
SCALE_FLOOR = 1e-2


class RandomCosts:
    """The same offers at random prices. Real prices hide most rules on graphs this small."""

    def __init__(self, costs, seed):
        self._costs, self._seed = costs, seed

    def offers(self, op, result, operands):
        rng = random.Random(f"{self._seed} {op.name if op.regions else op} {operands}")
        price = 1e-4 * rng.lognormvariate(0, 4) if operands else 0
        return [replace(offer, seconds=price) for offer in self._costs.offers(op, result, operands)]

    def conversions(self, type_):
        return self._costs.conversions(type_)


@dataclass(frozen=True)
class Reference:
    case: Case
    runs: list
    """Each feed that ONNX Runtime can run, with its outputs."""
    saturating: list
    """The same for the saturating variants of the first feed."""

    @cached_property
    def graph(self):
        return Job(self.case.model, Options(input_shapes=_shapes(self.case.model))).graph

    def fault(self, index, actual):
        feed, expected = (self.saturating + self.runs)[index]
        tolerance = TOLERANCES[self.case.dtype]
        wrong = difference(actual, expected, tolerance)
        # A chain of constants can make ordinary inputs as delicate as saturating ones.
        if wrong and (index < len(self.saturating) or self.case.is_delicate):
            compare = Comparison(tolerance, decided=frozenset(decided_outputs(self.graph)))
            wrong = beyond_rounding(self.graph, compare, feed, actual, expected).problem
        if wrong and index < len(self.saturating):
            # ONNX Runtime sums int64 in doubles. As in verification, onnx.reference may overrule it on such sums.
            nodes = OnnxNodes(load_onnx(self.case.model))
            sums = frozenset(node for node in nodes.file.model.graph if node.op_type == "ReduceSum")
            expected = Interpreter(nodes, by_reference=sums)(feed)
            return beyond_rounding(self.graph, compare, feed, actual, expected).problem and wrong
        return wrong


@dataclass
class Findings:
    checked: list[int] = field(default_factory=list)
    """The seeds whose original ONNX Runtime can run."""
    faults: list[tuple[int, str]] = field(default_factory=list)
    rules: set[str] = field(default_factory=set)


def check_seeds(seeds):
    """The graphs of a pack are optimized as one model, which halves the time that each takes."""
    findings = Findings()
    for pack, together in groupby(seeds, lambda seed: seed // PACK):
        references = [each for seed in together if (each := reference(random_case(seed))).runs]
        findings.checked += [each.case.seed for each in references]
        for target in ("cpu", "onnx") if references else ():
            # In each pack, one target has its real prices and the other random ones.
            _check(references, target, pack if (pack % 2 == 0) == (target == "cpu") else None, findings)
    return findings


def reference(case):
    def runs(feeds):
        for feed in feeds:
            with suppress(CannotRunError):
                yield feed, Session(case.model.SerializeToString())(feed)

    numbers = [name for name, x in case.feeds[0].items() if x.dtype != bool]
    return Reference(case, list(runs(case.feeds)), list(runs(saturating_inputs(case.feeds[0], numbers))))


def _shapes(model):
    declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    return {name: [dim.dim_param or dim.dim_value for dim in dims] for name, dims in declared.items()}


def check_padded(seeds):
    """Of these seeds, the graphs with symbolic dims, each in one bucket whose padding holds NaNs and large integers."""
    findings = Findings()
    for pack, together in groupby(seeds, lambda seed: seed // PACK):
        cases = (case for seed in together if _symbols((case := random_case(seed, always_symbolic=True)).model))
        references = [each for case in cases if (each := reference(case)).runs]
        findings.checked += [each.case.seed for each in references]
        if references:
            with patch("lowering.runtime.executor.padded_to", poisoned):
                _check(references, "padded", pack if pack % 2 else None, findings)
    return findings


def poisoned(x, shape, room):
    padded = np.full(room, np.nan if x.dtype.kind in "fV" else 101).astype(x.dtype)
    corner(padded, shape)[...] = corner(x, shape)
    return padded


def _symbols(model):
    return sorted({dim for shape in _shapes(model).values() for dim in shape if isinstance(dim, str)})


def _in_one_bucket(model, graph):
    """A run that is not padded is a fault too."""
    box = {name: Span(0, random.Random(name).choice((7, 8, 9, 12))) for name in _symbols(model)}
    program = Program(graph, serving=Serving(buckets=(Bucket(box, graph),)))

    def run(inputs):
        outputs = program(inputs)
        assert [bool(each.variant.symbols) for each in program.executables] == [True], "it was not padded"
        return outputs

    return run


def optimized(model, target, price_seed):
    """A function that runs the result, and the rules that built it."""
    options = {"target": "onnx"} if target == "onnx" else {"input_shapes": _shapes(model)}
    job = Job(model, Options(**options, verify=False))
    if price_seed is not None:
        job.costs = RandomCosts(job.costs, price_seed)
    outcome = job.search(job.rules)
    if target == "padded":
        return _in_one_bucket(model, outcome.graph), outcome.rules
    artifact = job.build(outcome)
    if target == "cpu":
        return artifact.program, artifact.outcome.rules
    written = onnx_ir.to_proto(artifact.model)
    onnx.checker.check_model(written, full_check=True)
    return Session(written.SerializeToString()), artifact.outcome.rules


def _check(references, target, price_seed, findings):
    label = target if price_seed is None else f"{target} with random prices"
    model = onnx.ModelProto()
    model.CopyFrom(references[0].case.model)
    for each in references[1:]:
        model.graph.MergeFrom(each.case.model.graph)
    try:
        run, rules = optimized(model, target, price_seed)
        findings.rules.update(rules)
        every = [each.saturating + each.runs for each in references]
        for index in range(max(map(len, every))):
            feeds = [runs[min(index, len(runs) - 1)][0] for runs in every]
            actual = run({name: array for feed in feeds for name, array in feed.items()})
            assert list(actual) == [output.name for output in model.graph.output]
            for each, runs in zip(references, every, strict=True):
                if index < len(runs) and (wrong := each.fault(index, actual)):
                    findings.faults.append((each.case.seed, f"{label}, run {index}: {wrong}"))
    except Exception as error:
        known = len(findings.faults)
        for each in references if len(references) > 1 else ():
            _check([each], target, price_seed, findings)
        if len(findings.faults) == known:
            place = traceback.extract_tb(error.__traceback__)[-1].name
            what = f"{label}, pack of {len(references)}: {type(error).__name__} in {place}: {str(error)[:300]}"
            findings.faults.append((references[0].case.seed, what))


def difference(actual, expected, tolerance):
    """What is wrong with these outputs, if anything."""
    for name, want in expected.items():
        got = actual[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        if want.dtype.kind != "f":
            if not np.array_equal(got, want):
                return f"{name} has other integers"
            continue
        got, want, finite = got.astype(FLOAT64), want.astype(FLOAT64), np.isfinite(want)
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
            return f"{name} differs on NaN or infinity"
        error = np.abs(got[finite] - want[finite]).max(initial=0) / np.abs(want[finite]).max(initial=SCALE_FLOOR)
        if error > tolerance:
            return f"{name} is off by {error:.2g}"
    return None
