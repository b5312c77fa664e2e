from eaves.reporting.html.changes import find_changes
from eaves.reporting.html.rails import MOST_ROWS, draw
from tensor_ir import build
from tensor_ir.graph import Graph, origin
from tensor_ir.types import FLOAT32, TensorType
from tests.eaves.models import normal
from tests.eaves.reporting.subjects import stack

X = build.parameter("x", TensorType(FLOAT32, (8, 8)))


def changes_of(before, after):
    """Each node costs a second."""
    seconds = dict.fromkeys([*before.nodes, *after.nodes], 1)
    return find_changes(before, after, (seconds, seconds))


def graph_of(*outputs):
    return Graph((X,), outputs, tuple(map(str, range(len(outputs)))))


def test_equal_graphs_have_no_change():
    assert changes_of(stack([4] * 3, folded=False), stack([4] * 3, folded=False)) == []


def test_layers_rewritten_alike_share_one_change_whatever_their_sizes():
    widths = [4, 8, 16, 4]
    (change,) = changes_of(stack(widths, folded=False), stack(widths, folded=True))
    assert [region.sources for region in change.regions] == [[f"matmul{n}", f"scale{n}"] for n in range(3)]
    assert (change.regions[0].title, change.saving, change.sizes_differ) == ("dot + mul → dot", 3, True)


def test_merged_matmuls_are_one_region():
    matmuls = []
    for seed, name in enumerate("qkv"):
        with origin(name):
            matmuls.append(build.matmul(X, build.constant(normal(8, 8, seed=seed))))
    with origin(*"qkv"):
        merged = build.matmul(X, build.constant(normal(8, 24)))
        slices = [build.slice_axis(merged, 1, start, 8) for start in (0, 8, 16)]
    (change,) = changes_of(graph_of(*matmuls), graph_of(*slices))
    assert [region.title for region in change.regions] == ["3 dot → dot + 3 slice"]


def test_a_matmul_that_took_in_a_distant_scale_is_paired_by_its_weight():
    x = build.parameter("x", TensorType(FLOAT32, (8, 64)))
    weight = build.constant(normal(64, 64))

    def attend(scale_first):
        with origin("scale" if scale_first else "query"):
            query = build.matmul(x, build.mul(weight, 2) if scale_first else weight)
        with origin("score"):
            score = build.matmul(query, build.constant(normal(64, 4, seed=scale_first)))
        with origin("scale"):
            return Graph((x,), (score if scale_first else build.mul(score, 2),))

    regions = [region for change in changes_of(attend(False), attend(True)) for region in change.regions]
    assert {region.title: region.sources for region in regions} == {
        "dot, in another form": ["query"],
        "dot + mul → dot": ["score", "scale"],
    }


def test_removed_ops_are_shown_without_their_unchanged_neighbours():
    def chain(with_transposes):
        x = X
        for step in range(3):
            for index in range(2 * with_transposes):
                with origin(f"transpose{step}.{index}"):
                    x = build.transpose(x, (1, 0))
            with origin(f"tanh{step}"):
                x = build.call("tanh", x)
        return graph_of(x)

    (change,) = changes_of(chain(True), chain(False))
    assert [region.title for region in change.regions] == ["2 transpose → nothing"] * 3


def test_a_value_keeps_its_rail_to_itself_until_its_last_reader():
    first = build.call("tanh", X)
    second = build.call("exp", first)
    nodes = [first, second, build.add(second, X)]
    drawing = draw(nodes)
    assert [(row.node, row.inside) for row in drawing.rows] == [(X, False), *((node, True) for node in nodes)]
    start, one, two, joined = (row.x for row in drawing.rows)
    assert start == joined < one == two
    assert (drawing.path.count("M"), drawing.left_out) == (4, 0)


def test_a_drawing_is_capped_and_counts_what_it_leaves_out():
    branches = [build.add(X, number) for number in range(100)]
    drawing = draw([*branches, build.concat(branches, 0)])
    assert (len(drawing.rows), drawing.left_out) == (MOST_ROWS, 101 - (MOST_ROWS - 1))
    assert drawing.width < 100
