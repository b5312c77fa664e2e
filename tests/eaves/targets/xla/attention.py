"""Attention as exporters write it."""

import numpy as np

from tests.eaves.models import normal, parse

MASKS = {
    "none": "masked = Identity(scaled)",
    "added": "masked = Add(scaled, mask)",
    "selected": "shown = Greater(mask, lowest) masked = Where(shown, scaled, lowest)",
}
SOFTMAXES = {
    "plain": "weights = Softmax(masked)",
    "widened": "wide = Cast<to=1>(masked) shares = Softmax(wide) weights = CastLike(shares, q)",
    "guarded": "shares = Softmax(masked) lost = IsNaN(shares) weights = Where(lost, zero, shares)",
}


def attention(dtype=np.float16, mask="added", softmax="plain", head_size=16):
    name = {np.float16: "float16", np.float32: "float"}[dtype]
    heads = f"{name}[2,3,8,{head_size}]"
    return parse(
        f"""({heads} q, {heads} k, {heads} v, {name}[2,1,8,8] mask) => ({heads} y) {{
            keys = Transpose<perm=[0,1,3,2]>(k)
            scores = MatMul(q, keys)
            scaled = Div(scores, four)
            {MASKS[mask]}
            {SOFTMAXES[softmax]}
            y = MatMul(weights, v)
        }}""",
        four=np.array(4, dtype),
        zero=np.array(0, dtype),
        lowest=np.array(-60000, dtype),
    )


def attention_inputs(fill=-np.inf):
    """A causal mask, with one row hidden altogether."""
    mask = np.triu(np.full((2, 1, 8, 8), fill, np.float16), 1)
    mask[1, 0, 2] = fill
    return {name: normal(2, 3, 8, 16, seed=n).astype(np.float16) for n, name in enumerate("qkv")} | {"mask": mask}
