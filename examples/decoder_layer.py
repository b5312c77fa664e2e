"""A whole GPT-2 decoder layer with its KV cache becomes one op with three results.

python examples/decoder_layer.py                       # on a small model that it builds
eaves optimize gpt2.onnx out.onnx --patterns examples/decoder_layer.py
"""

import numpy as np
import onnx

import eaves
from eaves import patterns as p
from eaves.patterns import Constant, Tensor


# fmt: off
@p.composite(required=True)
def decoder_layer(
    x: Tensor, past_key: Tensor, past_value: Tensor, mask: Tensor,
    gain_1: Constant, shift_1: Constant, w_qkv: Constant, b_qkv: Constant, w_out: Constant, b_out: Constant,
    gain_2: Constant, shift_2: Constant, w_up: Constant, b_up: Constant, w_down: Constant, b_down: Constant,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, length, width = x.shape
    _, heads, _, depth = past_key.shape
    qkv = (p.layer_norm(x) * gain_1 + shift_1) @ w_qkv + b_qkv
    q, k, v = (part.reshape(batch, length, heads, depth).swapaxes(1, 2) for part in p.split(qkv, 3, axis=-1))
    key, value = p.concat([past_key, k], axis=2), p.concat([past_value, v], axis=2)
    weights = p.softmax(q @ key.swapaxes(2, 3) / depth**0.5 + mask)
    weights = p.where(p.is_nan(weights), 0, weights)  # PyTorch's guard for a row that is all masked
    x = x + ((weights @ value).swapaxes(1, 2).reshape(batch, length, width) @ w_out + b_out)
    inner = p.gelu((p.layer_norm(x) * gain_2 + shift_2) @ w_up + b_up, approximate=True)
    return x + (inner @ w_down + b_down), key, value
# fmt: on


WIDTH, HEADS = 32, 4

# One layer as an exporter writes it: through Gemm, with the scale split between Q and K, and with dropout left in.
_LAYER = """
    n1_# = LayerNormalization(x_#, gain_1_#, shift_1_#)
    rows1_# = Reshape(n1_#, flat)
    qkv2_# = Gemm(rows1_#, w_qkv_#, b_qkv_#)
    qkv_# = Reshape(qkv2_#, merged)
    q0_#, k0_#, v0_# = Split<axis=2, num_outputs=3>(qkv_#)
    q1_# = Reshape(q0_#, by_head)
    k1_# = Reshape(k0_#, by_head)
    v1_# = Reshape(v0_#, by_head)
    q_# = Transpose<perm=[0,2,1,3]>(q1_#)
    k_# = Transpose<perm=[0,2,1,3]>(k1_#)
    v_# = Transpose<perm=[0,2,1,3]>(v1_#)
    key_# = Concat<axis=2>(past_key_#, k_#)
    value_# = Concat<axis=2>(past_value_#, v_#)
    kt_# = Transpose<perm=[0,1,3,2]>(key_#)
    qs_# = Mul(q_#, scale)
    ks_# = Mul(kt_#, scale)
    scores_# = MatMul(qs_#, ks_#)
    masked_# = Add(scores_#, mask)
    soft_# = Softmax(masked_#)
    blank_# = IsNaN(soft_#)
    weights_# = Where(blank_#, zero, soft_#)
    kept_# = Dropout(weights_#)
    mixed_# = MatMul(kept_#, value_#)
    joined_# = Transpose<perm=[0,2,1,3]>(mixed_#)
    rows2_# = Reshape(joined_#, flat)
    out2_# = Gemm<transB=1>(rows2_#, w_out_#, b_out_#)
    out_# = Reshape(out2_#, hidden)
    dropped_# = Dropout(out_#)
    middle_# = Add(dropped_#, x_#)
    n2_# = LayerNormalization(middle_#, gain_2_#, shift_2_#)
    wide_# = MatMul(n2_#, w_up_#)
    up_# = Add(wide_#, b_up_#)
    active_# = Gelu<approximate="tanh">(up_#)
    narrow_# = MatMul(active_#, w_down_#)
    down_# = Add(b_down_#, narrow_#)
    x_+ = Add(middle_#, down_#)
"""


def layers_and_weights(count: int) -> tuple[str, list[onnx.TensorProto]]:
    """The nodes that lead from x_0 to the last hidden state, in ONNX's text syntax, and their constants."""
    sizes = {"flat": [-1, WIDTH], "merged": [2, -1, 3 * WIDTH], "by_head": [0, 0, HEADS, -1], "hidden": [2, -1, WIDTH]}
    arrays = {name: np.array(size) for name, size in sizes.items()}
    arrays |= {"scale": np.array((WIDTH // HEADS) ** -0.25, np.float32), "zero": np.array(0, np.float32)}
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(["gain_1", "shift_1", "gain_2", "shift_2"], (WIDTH,))
    for name, (rows, columns) in {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}.items():
        shapes |= {f"w_{name}": (rows * WIDTH, columns * WIDTH), f"b_{name}": (columns * WIDTH,)}
    generator = np.random.default_rng(0)
    for layer in range(count):
        arrays |= {f"{name}_{layer}": generator.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()}
    nodes = "".join(_LAYER.replace("_#", f"_{layer}").replace("_+", f"_{layer + 1}") for layer in range(count))
    return nodes, [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]


def small_gpt(count: int = 2, past: int | str = 5, total: int | str = 8) -> onnx.ModelProto:
    nodes, weights = layers_and_weights(count)
    caches = [f"{kind}_{layer}" for layer in range(count) for kind in ("key", "value")]
    inputs = "".join(f", float[2,{HEADS},{past},{WIDTH // HEADS}] past_{name}" for name in caches)
    outputs = "".join(f", float[2,{HEADS},{total},{WIDTH // HEADS}] {name}" for name in caches)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 20]>
        gpt (float[2,3,{WIDTH}] x_0, float[2,1,3,{total}] mask{inputs}) => (float[2,3,{WIDTH}] x_{count}{outputs})
        {{{nodes}}}"""
    )
    model.graph.initializer.extend(weights)
    return model


if __name__ == "__main__":
    result = eaves.optimize(small_gpt(), "onnx", patterns=[decoder_layer])
    for node in result.to_onnx().graph.node:
        print(f"{', '.join(node.output)} = {node.domain}.{node.op_type}({', '.join(node.input)})")
    print(f"Verification: {result.report.verification.status}")
