import jax.numpy as jnp
import numpy as np
import pytest

import eaves
from tests.eaves.models import layer, normal, parse

CACHE_BYTES = 256 * 64 * 4


def cache_update(**defaults):
    return parse(
        """(float[256,64] cache, int64[1,1] position, float[1,64] row) => (float[1,64] total, float[256,64] updated) {
            updated = ScatterND(cache, position, row)
            axes = Constant<value_ints=[0]>()
            total = ReduceSum(updated, axes)
        }""",
        **defaults,
    )


def step(number):
    return {"position": np.array([[number]]), "row": np.full((1, 64), number + 1, np.float32)}


def aligned_zeros():
    """XLA adopts such an array without copying it."""
    space = np.zeros(CACHE_BYTES + 64, np.uint8)
    return space[-space.ctypes.data % 64 :][:CACHE_BYTES].view(np.float32).reshape(256, 64)


@pytest.fixture(scope="module")
def result():
    return eaves.optimize(cache_update(), donate="cache")


@pytest.fixture(scope="module", params=["compiled", "loaded", "trusted"])
def program(request, result, tmp_path_factory):
    if request.param == "compiled":
        return result.compile()
    (path,) = result.save(tmp_path_factory.mktemp("bundle") / "model.eaves")
    return eaves.load(path, trust=request.param == "trusted")


def test_the_report_counts_aliased_bytes(result):
    built = result.report.compilation
    assert (result.report.verification.status, result.report.warnings) == ("passed", [])
    assert built.aliased_bytes == CACHE_BYTES
    assert built.memory_bytes == built.argument_bytes + built.output_bytes + built.temporary_bytes - CACHE_BYTES
    assert eaves.optimize(cache_update(), verify=False).report.compilation.aliased_bytes == 0


def test_a_device_array_is_updated_in_place(program):
    cache = program.on_device({"cache": aligned_zeros(), **step(0)})["updated"]
    address = cache.unsafe_buffer_pointer()
    updated = program.on_device({"cache": cache, **step(1)})["updated"]
    assert updated.unsafe_buffer_pointer() == address
    assert np.asarray(updated)[:3, 0].tolist() == [1, 2, 0]
    with pytest.raises(eaves.InvalidInputError, match="'cache' was donated"):
        program({"cache": cache, **step(2)})


def test_numpy_inputs_and_earlier_outputs_never_change(program):
    caches = [aligned_zeros()]
    for number in range(3):
        caches.append(program({"cache": caches[-1], **step(number)})["updated"])
    assert [cache[:3, 0].tolist() for cache in caches] == [[0, 0, 0], [1, 0, 0], [1, 2, 0], [1, 2, 3]]


def test_memory_that_numpy_shares_with_a_device_array_never_changes(program):
    mine = aligned_zeros()
    first = program.on_device({"cache": jnp.asarray(mine), **step(0)})["updated"]
    view = np.asarray(first)
    assert program({"cache": first, **step(1)})["total"][0, 0] == 3
    assert not mine.any()
    assert view[:2, 0].tolist() == [1, 0]


def test_a_default_value_outlives_its_donation():
    program = eaves.optimize(cache_update(cache=np.ones((256, 64), np.float32)), donate="cache").compile()
    assert [program(step(number))["total"][0, 0] for number in range(3)] == [256, 257, 258]


def test_one_array_for_two_inputs_with_dynamic_dims():
    model = parse("(float[n] a, float[n] b) => (float[n] c, float[n] d) { c = Add(a, b) d = Mul(a, b) }")
    program = eaves.optimize(model, donate=["a", "b"], input_shapes={"a": ["n"], "b": ["n"]}).compile()
    x = normal(40)
    shared = jnp.array(x)
    outputs = program({"a": shared, "b": shared})
    np.testing.assert_allclose([outputs["c"], outputs["d"]], [x + x, x * x], rtol=1e-6)


def test_an_input_that_fits_no_output_is_kept_with_a_warning():
    result, x = eaves.optimize(layer(), donate="x"), jnp.ones((2, 64))
    assert "not updated in place" in result.report.warnings[0]
    result.compile()({"x": x})
    assert not x.is_deleted()


@pytest.mark.parametrize(
    ("options", "message"), [({"donate": "cach"}, "donate.*'cache'"), ({"donate": "cache", "target": "onnx"}, "onnx")]
)
def test_refusals(options, message):
    with pytest.raises(eaves.InvalidOptionError, match=message):
        eaves.optimize(cache_update(), **options)
