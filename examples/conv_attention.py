"""A small image classifier with random weights: convolutions, one of them depthwise, then attention.

Usage: conv_attention.py [OUT.onnx]
"""

import math
import sys

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
conv_attention (float[1, 3, 128, 128] image) => (float[1, 10] logits)
<int64[3] flat = {1, 96, 256}, int64[4] by_head = {1, 256, 3, 32}, int64[3] by_token = {1, 256, 96},
 float scale = {0.17677669}>
{
    stem_raw = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, stem_w)
    stem_normed = BatchNormalization (stem_raw, stem_gain, stem_bias, stem_mean, stem_variance)
    stem = Relu (stem_normed)

    wide_raw = Conv (stem, widen_w, widen_bias)
    wide = Relu (wide_raw)
    mixed_raw = Conv <group = 96, pads = [1, 1, 1, 1]> (wide, depthwise_w, depthwise_bias)
    mixed = Relu (mixed_raw)
    narrow = Conv (mixed, narrow_w, narrow_bias)
    block = Add (stem, narrow)

    patches = Conv <strides = [4, 4]> (block, patch_w, patch_bias)
    columns = Reshape (patches, flat)
    tokens = Transpose <perm = [0, 2, 1]> (columns)
    normed = LayerNormalization (tokens, norm_gain, norm_bias)

    q = MatMul (normed, q_w)
    k = MatMul (normed, k_w)
    v = MatMul (normed, v_w)
    q_split = Reshape (q, by_head)
    k_split = Reshape (k, by_head)
    v_split = Reshape (v, by_head)
    q_heads = Transpose <perm = [0, 2, 1, 3]> (q_split)
    k_heads = Transpose <perm = [0, 2, 3, 1]> (k_split)
    v_heads = Transpose <perm = [0, 2, 1, 3]> (v_split)
    unscaled = MatMul (q_heads, k_heads)
    scores = Mul (unscaled, scale)
    shares = Softmax (scores)
    heads = MatMul (shares, v_heads)
    joined = Transpose <perm = [0, 2, 1, 3]> (heads)
    attended = Reshape (joined, by_token)
    projected = MatMul (attended, out_w)
    features = Add (tokens, projected)

    pooled = ReduceMean <axes = [1], keepdims = 0> (features)
    logits = Gemm <transB = 1> (pooled, head_w, head_bias)
}
"""

WEIGHTS = {
    "stem_w": (32, 3, 3, 3),
    "widen_w": (96, 32, 1, 1),
    "depthwise_w": (96, 1, 3, 3),
    "narrow_w": (32, 96, 1, 1),
    "patch_w": (96, 32, 4, 4),
    **dict.fromkeys(["q_w", "k_w", "v_w", "out_w"], (96, 96)),
    "head_w": (10, 96),
    **dict.fromkeys(["stem_gain", "stem_bias", "stem_mean", "stem_variance", "narrow_bias"], (32,)),
    **dict.fromkeys(["widen_bias", "depthwise_bias", "patch_bias", "norm_gain", "norm_bias"], (96,)),
    "head_bias": (10,),
}


def build() -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    rng = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        if name.endswith(("gain", "variance")):
            values = rng.uniform(0.7, 1.3, shape)
        else:
            values = rng.normal(0, math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return model


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "conv_attention.onnx"
    onnx.save(build(), path)
    print(f"Wrote {path}")
