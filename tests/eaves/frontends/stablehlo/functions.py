"""JAX functions that between them reach every converter, with values on which StableHLO and NumPy differ."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.eaves.models import normal

EDGES = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -2.5, 300.7, -300.7, 7e4, 5e9, -5e9, 1e-8, 1e20])
INTEGERS = np.int32([-(2**31), 2**31 - 1, -7, 7, 0, -1, 33, 5])
DIVISORS = np.int32([-1, 0, 2, -2, 0, 32, 1, -3])
INDICES = np.int32([[-9, -1, 0], [2, 4, 9]])
CUBE, MATRIX, IMAGE, KERNEL = normal(5, 4, 6), normal(6, 6), normal(2, 7, 8, 4), normal(3, 2, 4, 6)


def arithmetic(x, y):
    unary = (jnp.abs, jnp.negative, jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.isfinite, jnp.isnan)
    binary = (jnp.maximum, jnp.minimum, jnp.fmax, lax.eq, lax.ne, lax.lt, lax.ge, lax.rem, jnp.arctan2, jnp.copysign)
    special = (jnp.maximum(x, 0), jnp.maximum(x, -np.inf), jnp.clip(x, y, 1), lax.clamp(-1.0, x, 2.0), jnp.sort(x))
    return [f(x) for f in unary], [f(x, y) for f in binary], special


def curves(x):
    named = "exp expm1 log log1p sqrt cbrt tanh sin cos tan arcsin arccos arctan sinh cosh arcsinh arctanh square"
    activations = (jax.nn.sigmoid, jax.nn.softplus, jax.nn.gelu, jax.nn.silu, jax.nn.elu, jax.nn.log_softmax)
    others = (lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, lax.rsqrt, lambda x: x**3, lambda x: jnp.abs(x) ** x)
    return [f(x) for f in (*(getattr(jnp, name) for name in named.split()), *activations, *others)]


def conversions(x):
    types = (bool, np.int8, np.uint8, np.int16, np.int32, np.uint32, np.float16, jnp.bfloat16, jnp.float8_e4m3fn)
    casts = [lax.convert_element_type(value, to) for to in types for value in (x, jnp.asarray(EDGES))]
    bits = [lax.bitcast_convert_type(x[1:], to) for to in (np.int32, np.uint8)]
    return [cast.astype(np.float32) for cast in casts], bits, lax.reduce_precision(x, 5, 3)


def integers(a, b):
    shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    binary = (lax.div, lax.rem, jnp.floor_divide, jnp.mod, lax.bitwise_xor, lax.mul, *shifts)
    pairs = ((a, b), (a.astype(np.uint8), b.astype(np.uint8)), (jnp.asarray(INTEGERS), jnp.asarray(DIVISORS * 4 + 1)))
    by_constants = [f(a, np.int32(n)) for f in binary[:4] for n in (3, -4)]
    flags = [f(a > 0, b > 0) for f in (jnp.add, jnp.multiply, jnp.maximum, lax.lt, lax.ne)]
    unary = (lax.abs, lax.sign, lax.population_count, lax.clz, lax.bitwise_not)
    return [f(*pair) for f in binary for pair in pairs], by_constants, flags, [f(a) for f in unary]


def moves(x):
    return (
        x.transpose(2, 0, 1).reshape(6, 20),
        x[::-1, 1:4:2, ::-2],
        jnp.tile(x, (1, 2, 1)),
        lax.pad(x, 2.0, [(1, -2, 0), (-1, 2, 0), (0, 0, 0)]),
        lax.pad(x, 2.0, [(-6, 3, 0), (0, 0, 0), (2, -7, 0)]),
        lax.pad(x, x[0, 0, 0], [(1, 0, 2), (0, -1, 1), (0, 0, 0)]),
        jnp.concatenate([x, x[:, :0], x * 2], 1),
        jnp.roll(x, 2, 2),
        jnp.tril(x) + jnp.arange(4)[:, None],
        jnp.pad(x, 2, "reflect"),
        lax.optimization_barrier((x, x + 1)),
    )


def indexing(x, i):
    start, clamped = i[0, 0], {"allow_negative_indices": False}
    windows = lax.GatherDimensionNumbers((0, 2, 3), (), (1,))
    return (
        [jnp.take(x, i, axis, mode=mode) for axis in range(3) for mode in ("clip", "fill")],
        [
            x[i],
            x[:, i],
            x[i, i],
            x[i, :, i],
            x[i[0], 1:3],
            jnp.take_along_axis(x, i[None, :1] + 0 * x[..., :3].astype(int), 2),
        ],
        [
            lax.dynamic_slice(x, (at, 1, at), (2, 4, 3), **clamped)
            for at in (start, i[0, 1], i[1, 0], i[1, 2], jnp.array(-3), jnp.array(9))
        ],
        lax.dynamic_update_slice(x, x[:2, :2] + 1, (start, i[1, 2], 0), **clamped),
        lax.gather(x, i[0, :, None], windows, (5, 1, 6), mode="promise_in_bounds"),
        jax.vmap(lambda at: lax.dynamic_slice_in_dim(x, at, 2))(i[1]),
        [x.at[i[1]].set(1), x.at[i].add(1), x.at[:, i[0]].max(0, mode="clip")],
    )


def reductions(x, edges):
    reducers = (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.mean, jnp.var, jnp.argmax, jnp.argsort)
    return (
        [f(x, axis=1) for f in reducers],
        [f(edges) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.nanmax, lax.cummax)],
        [jnp.any(x > 1, (0, 2)), jnp.all(x > -1, 1), jnp.sum(x > 0), jnp.sum(x[:0], 0), jnp.max(x, initial=9.0)],
        [lax.reduce(x, np.float32(3), f, (0, 1)) for f in (lax.add, lax.min)],
        lax.reduce(x, np.float32(0), lambda a, b: jnp.maximum(jnp.abs(a), jnp.abs(b)) + 0 * 2.0, (2,)),
        [jnp.cumsum(x, 1), lax.cumsum(x, 2, reverse=True), lax.cumlogsumexp(x), lax.top_k(x, 2)],
    )


def windows(x):
    def pool(x, start, f, padding="SAME", **more):
        return lax.reduce_window(x, np.float32(start), f, (1, 3, 2, 1), (1, 2, 1, 1), padding, **more)

    return (
        [pool(x, -np.inf, lax.max), pool(x, 0, lax.add), pool(x, np.inf, lax.min), pool(x, 0.5, lax.max)],
        pool(x, 0, lax.add, "VALID", window_dilation=(1, 2, 2, 1)),
        pool(x, -np.inf, lax.max, "VALID", base_dilation=(1, 2, 1, 1)),
        jax.grad(lambda x: pool(x, -np.inf, lax.max).sum())(x),
    )


def matmuls(x, m):
    half, small = m.astype(jnp.bfloat16), (m * 40).astype(np.int8)
    return (
        [x @ m, m[0] @ m, m[0] @ m[1], jnp.outer(m[0], m[1]), jnp.dot(x, m, precision="highest")],
        [jnp.einsum("abc,adc->bda", x, x), jnp.einsum("abc,abc->b", x, x), jnp.einsum("abc,cd->dba", x, m)],
        lax.dot_general(x, x.transpose(2, 0, 1), (((2, 0), (0, 1)), ((), ()))),
        jnp.dot(half, half, preferred_element_type=np.float32),
        [jnp.dot(small, small, preferred_element_type=np.int32), jnp.dot(small, small), jnp.dot(m > 0, m < 0)],
    )


def convolutions(x, k):
    def conv(x, k, strides=(1, 1), padding="SAME", out="NHWC", **more):
        return lax.conv_general_dilated(x, k, strides, padding, dimension_numbers=("NHWC", "HWIO", out), **more)

    return (
        [conv(x, k), conv(x, k, (2, 3), "VALID", "CWNH"), conv(x, k, padding=[(-1, 2), (1, -2)])],
        conv(x, k, (2, 1), [(2, 1), (0, 3)], lhs_dilation=(2, 3), rhs_dilation=(2, 1)),
        [conv(x, k[:, :, :2], feature_group_count=2), conv(x, k[:, :, :1, :4], feature_group_count=4)],
        conv(x, k, batch_group_count=2),
        lax.conv_transpose(x, k, (2, 2), "SAME"),
        jax.grad(lambda *both: (conv(*both, (2, 2)) ** 2).sum(), (0, 1))(x, k),
        jnp.convolve(x[0, 0, :, 0], k[0, 0, 0, :3]),
    )


def control(x, m, i):
    def cell(h, row):
        return (h := jnp.tanh(h @ m.T.T + row @ MATRIX)), h.sum()

    branches = [jnp.sin, lambda x: x @ m, lambda x: x * m[0], jnp.zeros_like, lambda x: x]
    return (
        lax.scan(cell, x[0], x),
        lax.scan(cell, x[0], x[:0])[0],
        jax.grad(lambda h: lax.scan(cell, h, x, reverse=True)[1].sum())(x[0]),
        [lax.switch(at, branches, x) for at in (i[0, 0], i[0, 2], i[1, 0], i[1, 2])],
        [lax.cond(flag, lambda: x + 1, lambda: x @ m) for flag in (i[0, 0] > 0, i[1, 0] > 0, True)],
        lax.while_loop(lambda s: s[0] < i[1, 1], lambda s: (s[0] + 1, s[2], s[1]), (0, x, x * 2)),
        lax.fori_loop(0, 3, lambda n, x: lax.fori_loop(0, n, lambda _, x: lax.cond(n > 1, jnp.cos, jnp.sin, x), x), x),
    )


def libraries(m):
    square, spectrum = m @ m.T + jnp.eye(6), jnp.fft.rfft(m) * np.complex64([1j, 2, 3, 4j])
    return (
        [jnp.linalg.solve(square, m), jnp.linalg.cholesky(square), jnp.linalg.eigvalsh(square), jnp.linalg.det(m)],
        [jnp.fft.irfft(spectrum.T[:, ::-1].T), jnp.abs(spectrum), spectrum @ spectrum.conj().T, spectrum.sum()],
        jax.random.normal(jax.random.key(3), (4,)),
        lax.rng_bit_generator(jnp.arange(4, dtype=np.uint32), (3,)),
        jnp.sort(jnp.asarray(normal(40, 40)), 0)[:6, :6] @ m,
        m.astype(jnp.bfloat16) * jnp.asarray(MATRIX, jnp.bfloat16),
    )


FUNCTIONS = {
    arithmetic: (EDGES, EDGES[::-1].copy()),
    curves: (np.linspace(-0.95, 0.95, 12, dtype=np.float32),),
    conversions: (EDGES,),
    integers: (INTEGERS, DIVISORS),
    moves: (CUBE,),
    indexing: (CUBE, INDICES),
    reductions: (CUBE, EDGES[::-1].copy()),
    windows: (IMAGE,),
    matmuls: (CUBE, MATRIX),
    convolutions: (IMAGE, KERNEL),
    control: (CUBE, MATRIX, INDICES),
    libraries: (MATRIX,),
}
