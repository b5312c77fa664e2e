"""JAX programs beside plain `jax.jit`: their speed, and whether their bundles keep their results in a fresh process.

Usage: python benchmarks/jax_programs.py [NAME ...]
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tables import header, row

import eaves
from eaves.timing import time_alternately

RUNS = 21
RANDOM = np.random.default_rng(0)

_RUN_BUNDLE = """
import sys, numpy, eaves
numpy.savez(sys.argv[3], *eaves.load(sys.argv[1])(dict(numpy.load(sys.argv[2]))).values())
"""

Program = tuple[Callable[[Any, Any], Any], Any, Any]
"""A function of parameters and data, with an example of each."""


def weight(*shape: int) -> jax.Array:
    return jnp.asarray(RANDOM.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[:-1]) or 1), jnp.float32)


def _norm(x: Any, scale: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale


def _logits(params: Any, tokens: Any) -> Any:
    x = params["embedding"][tokens]
    batch, length, width = x.shape
    for layer in params["layers"]:
        h = _norm(x, layer["norm1"])
        q, k, v = ((h @ layer[name]).reshape(batch, length, 4, -1) for name in "qkv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(width / 4)
        attention = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
        x += jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ layer["o"]
        x += jax.nn.gelu(_norm(x, layer["norm2"]) @ layer["up"]) @ layer["down"]
    return x @ params["embedding"].T


def transformer() -> Program:
    def layer() -> dict[str, Any]:
        attention = {name: weight(256, 256) for name in "qkvo"}
        return {
            **attention,
            "norm1": weight(256),
            "norm2": weight(256),
            "up": weight(256, 1024),
            "down": weight(1024, 256),
        }

    tokens = jnp.asarray(RANDOM.integers(0, 1000, (2, 128), np.int32))
    return _logits, {"embedding": weight(1000, 256), "layers": [layer(), layer()]}, tokens


def transformer_gradient() -> Program:
    def loss(params: Any, tokens: Any) -> Any:
        predicted = jax.nn.log_softmax(_logits(params, tokens))
        return -jnp.take_along_axis(predicted, jnp.roll(tokens, -1, 1)[..., None], -1).mean()

    return jax.value_and_grad(loss), *transformer()[1:]


def depthwise_cnn() -> Program:
    conv = partial(lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    blocks = [(32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)]

    def classify(params: Any, x: Any) -> Any:
        x = jax.nn.relu6(conv(x, params["stem"], (2, 2)))
        for (spatial, bias, mixing), (channels, _, stride) in zip(params["blocks"], blocks, strict=True):
            x = jax.nn.relu6(conv(x, spatial, (stride, stride), feature_group_count=channels) + bias)
            x = jax.nn.relu6(conv(x, mixing, (1, 1)))
        return x.mean((1, 2)) @ params["head"]

    layers = [(weight(3, 3, 1, a), weight(a), weight(1, 1, a, b)) for a, b, _ in blocks]
    return (
        classify,
        {"stem": weight(3, 3, 3, 32), "blocks": layers, "head": weight(256, 10)},
        128 * weight(1, 128, 128, 3),
    )


def scan_rnn() -> Program:
    def gru(params: Any, xs: Any) -> Any:
        def cell(h: Any, x: Any) -> Any:
            update, reset = (jax.nn.sigmoid(x @ params[f"w{gate}"] + h @ params[f"u{gate}"]) for gate in "zr")
            h = (1 - update) * h + update * jnp.tanh(x @ params["wh"] + (reset * h) @ params["uh"] + params["bias"])
            return h, h

        return lax.scan(cell, jnp.zeros((xs.shape[1], 256)), xs)

    matrices = {f"{kind}{gate}": weight(rows, 256) for kind, rows in (("w", 128), ("u", 256)) for gate in "zrh"}
    return gru, {**matrices, "bias": weight(256)}, 28 * weight(100, 8, 128)


def sorts_and_algebra() -> Program:
    def fit(params: Any, x: Any) -> Any:
        features = jnp.tanh(x @ params["projection"])
        gram = features.T @ features + 10 * jnp.eye(128)
        coefficients = jnp.linalg.solve(gram, features.T @ jnp.sort(x, 0))
        largest, _ = lax.top_k(features, 5)
        return coefficients, jnp.linalg.cholesky(gram), jnp.linalg.eigvalsh(gram), largest, jnp.argsort(x[:, 0])

    return fit, {"projection": weight(64, 128)}, 22 * weight(512, 64)


PROGRAMS = {f.__name__: f for f in (transformer, transformer_gradient, depthwise_cnn, scan_rnn, sorts_and_algebra)}


def fresh_error(fast: eaves.OptimizedFunction, arguments: Any, expected: Any) -> float:
    """The largest error of the saved bundle in another process, as a share of each output's largest value."""
    inputs: dict[str, Any] = dict(zip(fast.report.inputs, jax.tree.leaves(arguments), strict=True))
    with TemporaryDirectory() as folder:
        bundle, given, got = (Path(folder, name) for name in ("model.eaves", "inputs.npz", "outputs.npz"))
        fast.result.save(bundle)
        np.savez(given, **inputs)
        subprocess.run([sys.executable, "-c", _RUN_BUNDLE, bundle, given, got], check=True)
        with np.load(got) as outputs:
            pairs = zip(outputs.values(), map(np.asarray, jax.tree.leaves(expected)), strict=True)
            return max(float(np.abs(ours - theirs).max() / np.abs(theirs).max()) for ours, theirs in pairs)


def measure(function: Callable[..., Any], arguments: Any) -> list[str]:
    fast = eaves.optimize_function(function, *arguments, compare=False)
    calls: dict[str, Any] = {"plain": jax.jit(function), "direct": fast, "jitted": jax.jit(fast)}
    timings = time_alternately({name: partial(_wait, call, arguments) for name, call in calls.items()}, RUNS)
    plain, direct, jitted = (timings[name].median for name in calls)
    status = "fallback" if fast.report.fallback else fast.report.verification.status
    error = fresh_error(fast, arguments, calls["plain"](*arguments))
    return [f"{1e3 * plain:.1f}", f"{plain / direct:.2f}x", f"{plain / jitted:.2f}x", status, f"{error:.0e}"]


def _wait(call: Callable[..., Any], arguments: Any) -> None:
    jax.block_until_ready(call(*arguments))  # type: ignore[no-untyped-call]


def main(names: list[str]) -> None:
    header("Program", "Parameters", "`jax.jit`, ms", "Speed-up", "Under `jax.jit`", "Verification", "Fresh error")
    for name in names or PROGRAMS:
        function, params, data = PROGRAMS[name]()
        row([name, "arguments", *measure(function, (params, data))])
        row([name, "closed over", *measure(partial(function, params), (data,))])


if __name__ == "__main__":
    main(sys.argv[1:])
