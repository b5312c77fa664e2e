import pytest

from eaves import Options
from eaves.optimizer import Optimizer
from eaves.reporting.html.kernels import alike, kernels_of
from eaves.reporting.html.roofline import RooflinePlot, can_plot
from egraph.cost.estimate import estimate
from egraph.cost.pricing import Pricing
from egraph.cost.profile import load_profile
from tests.eaves.models import normal, parse
from tests.eaves.reporting.subjects import cpu_costs, stack

MODEL = parse(
    """(float[2,8,16,16] x, bool flag) => (float[2,8,16,16] y, float[2,2048] z) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)
        r = Relu(c)
        square = Mul(r, r)
        mean = ReduceMean(square)
        s = Add(r, mean)
        y = If(flag)<then_branch = g1 () => (a) { a = Tanh(s) }, else_branch = g2 () => (e) { e = Softmax(s) }>
        z = Flatten(r)
    }""",
    w=normal(8, 8, 3, 3),
    b=normal(8),
)


def costs_and_graph(target):
    job = Optimizer(MODEL, Options(target=target, profile="cpu" if target == "cpu" else None))
    return job.costs, job.graph


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_kernels_add_up_to_the_estimate(target):
    costs, graph = costs_and_graph(target)
    kernels, total = kernels_of(graph, Pricing(costs, {})), estimate(graph, costs)
    assert sum(kernel.seconds for kernel in kernels) == pytest.approx(total.seconds)
    assert sum(kernel.bytes for kernel in kernels) == total.bytes
    assert sum(kernel.flops for kernel in kernels) == total.flops


def test_a_loop_of_fused_ops_is_one_kernel_that_pays_its_load_and_its_store():
    kernels = kernels_of(stack([64] * 4, folded=False), Pricing(cpu_costs(), {}))
    found = {kernel.kind: (set(kernel.label.split(" + ")), kernel.bytes, count) for kernel, count in alike(kernels)}
    activation = 8 * 64 * 4
    assert found == {
        "Matmuls": ({"matmul"}, 2 * activation + 64 * 64 * 4, 3),
        "Elementwise": ({"mul", "tanh"}, 2 * activation + 4, 3),
    }


def test_the_roof_is_the_targets_however_slow_the_model():
    pricing, profile = Pricing(cpu_costs(), {}), load_profile("cpu")
    plot = RooflinePlot(kernels_of(stack([4, 4], folded=False), pricing), pricing)
    assert plot.peak == pytest.approx(profile.flops_per_second.dot, rel=0.25)
    assert profile.bytes_per_second.memory < plot.bandwidth <= profile.bytes_per_second.cache


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_each_kernel_is_plotted_within_the_axes_and_under_the_roof(target):
    costs, graph = costs_and_graph(target)
    pricing = Pricing(costs, {})
    kernels = list(filter(can_plot, kernels_of(graph, pricing)))
    plot = RooflinePlot(kernels, pricing)
    dots = plot.dots(kernels)
    assert sum(dot.count for dot in dots) == len(kernels) > 2
    for dot in dots:
        intensity = dot.slowest.flops / dot.slowest.bytes
        assert plot.x.start <= dot.x <= plot.x.end
        assert plot.y(min(plot.peak, plot.bandwidth * intensity)) <= dot.y <= plot.y.start
