from eaves.reporting.html.changes import changed_regions
from eaves.reporting.html.rails import MOST_ROWS, draw
from eaves.reporting.html.sentences import listing, tell
from tensor_ir import build
from tensor_ir.graph import Graph, origin
from tensor_ir.types import FLOAT32, TensorType
from tests.eaves.models import normal
from tests.eaves.reporting.subjects import stack

X = build.parameter("x", TensorType(FLOAT32, (8, 8)))


def changes_of(before, after, **node_ops):
    """Each node costs a second."""
    seconds = dict.fromkeys([*before.nodes, *after.nodes], 1)
    return tell(changed_regions(before, after, (seconds, seconds)), before, node_ops)


def graph_of(*outputs):
    return Graph((X,), outputs, tuple(map(str, range(len(outputs)))))


def test_equal_graphs_have_no_change():
    assert changes_of(stack([4] * 3, folded=False), stack([4] * 3, folded=False)) == []


def test_layers_rewritten_alike_share_one_change_whatever_their_sizes():
    widths = [4, 8, 16, 4]
    (change,) = changes_of(stack(widths, folded=False), stack(widths, folded=True))
    assert [region.sources for region in change.regions] == [[f"matmul{n}", f"scale{n}"] for n in range(3)]
    assert change.sentence == "In 3 places, 1 matmul and 1 mul nodes became 1 matmul op."
    assert (change.saving, change.sizes_differ) == (3, True)


def test_merged_matmuls_are_one_region():
    matmuls = []
    for seed, name in enumerate("qkv"):
        with origin(name):
            matmuls.append(build.matmul(X, build.constant(normal(8, 8, seed=seed))))
    with origin(*"qkv"):
        merged = build.matmul(X, build.constant(normal(8, 24)))
        slices = [build.slice_axis(merged, 1, start, 8) for start in (0, 8, 16)]
    (change,) = changes_of(graph_of(*matmuls), graph_of(*slices), q="Gemm", k="Gemm", v="MatMul")
    assert change.sentence == "2 Gemm and 1 MatMul nodes became 1 matmul and 3 slice ops."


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

    assert {change.sentence: change.regions[0].sources for change in changes_of(attend(False), attend(True))} == {
        "1 matmul node got other weights, shapes or layouts.": ["query"],
        "1 matmul and 1 mul nodes became 1 matmul op.": ["score", "scale"],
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
    assert change.sentence == "In 3 places, 2 transpose nodes were removed."


def test_what_only_the_ir_shows_is_no_change():
    def mean(*names, flat=False):
        with origin(*names):
            reduced = build.reduce("mean", X, [1])
            return graph_of(build.reshape(reduced, (8,)) if flat else reduced)

    assert changes_of(mean("mean"), mean("mean", "twin")) == []
    assert changes_of(mean("mean", flat=True), mean("mean"), mean="ReduceMean") == []


def test_a_long_listing_is_cut_short_and_still_adds_up():
    assert listing(dict.fromkeys("abcdefgh", 2), "node") == "2 a, 2 b, 2 c, 2 d, 2 e and 6 other nodes"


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
