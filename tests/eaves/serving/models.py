"""Small models in the forms that people serve."""

import numpy as np

from tests.eaves.models import normal, parse, reference

CARRY = {"present.*": "past.*"}
WIDTH, HEADS, WORDS = 32, 2, 50


def encoder():
    """Its pooling and its attention have no mask, so any padding would show. Its table has 40 positions."""
    return parse(
        """(int64[batch,seq] ids) => (float[batch,seq,64] tokens, float[batch,64] pooled, float[batch,64] last) {
            length = Shape<start = 1>(ids)
            positions = Slice(places, zero, length, zero)
            words = Gather(table, ids)
            x = Add(words, positions)
            q = MatMul(x, w)
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(q, keys)
            weights = Softmax(scores)
            tokens = MatMul(weights, x)
            pooled = ReduceMean<keepdims = 0>(tokens, one)
            last = Gather<axis = 1>(tokens, end)
        }""",
        table=normal(WORDS, 64),
        places=normal(40, 64, seed=1),
        w=normal(64, 64, seed=2) / 32,
        zero=np.array([0]),
        one=np.array([1]),
        end=np.array(-1),
    )


def ids(*shape):
    return {"ids": np.random.default_rng(sum(shape)).integers(0, WORDS, shape)}


def decoder():
    """What tests/data/buckets-4.eaves was made from. That file stands for users' bundles: never build it again."""
    caches = [f'float[batch,{HEADS},past,16] "past.{name}"' for name in ("key", "value")]
    after = [f'float[batch,{HEADS},longer,16] "present.{name}"' for name in ("value", "key")]
    projections = (
        f"{x}0 = MatMul(x, w{x}) {x}1 = Reshape({x}0, split) {x} = Transpose<perm = [0, 2, 1, 3]>({x}1)" for x in "qkv"
    )
    return parse(
        f"""(int64[batch,new] ids, int64[batch,total] mask, {", ".join(caches)})
            => (float[batch,new,{WORDS}] logits, {", ".join(after)}) {{
            x = Gather(table, ids)
            {" ".join(projections)}
            "present.key" = Concat<axis = 2>("past.key", k)
            "present.value" = Concat<axis = 2>("past.value", v)
            keys = Transpose<perm = [0, 1, 3, 2]>("present.key")
            scores = MatMul(q, keys)
            shape = Shape<start = 2>(scores)
            ones = Expand(yes, shape)
            before = Shape<start = 2, end = 3>("past.key")
            offset = Squeeze(before)
            causal = Trilu<upper = 0>(ones, offset)
            given = Cast<to = 9>(mask)
            wide = Unsqueeze(given, axes)
            seen = And(causal, wide)
            masked = Where(seen, scores, lowest)
            weights = Softmax(masked)
            mixed = MatMul(weights, "present.value")
            apart = Transpose<perm = [0, 2, 1, 3]>(mixed)
            together = Reshape(apart, join)
            logits = MatMul(together, out)
        }}""",
        table=normal(WORDS, WIDTH),
        **{f"w{x}": normal(WIDTH, WIDTH, seed=seed) / 4 for seed, x in enumerate("qkv", 1)},
        out=normal(WIDTH, WORDS, seed=4),
        split=np.array([0, 0, HEADS, 16]),
        join=np.array([0, 0, WIDTH]),
        axes=np.array([1, 2]),
        yes=np.array(True),
        lowest=np.array(np.finfo(np.float32).min),
    )


def original_session(batch):
    model, past = decoder(), {f"past.{x}": np.zeros((batch, HEADS, 0, 16), np.float32) for x in ("key", "value")}

    def step(inputs):
        outputs = reference(model, inputs | past)
        past.update({name: outputs[name.replace("past", "present")] for name in past})
        return {"logits": outputs["logits"]}

    step.state = past
    return step


def generate(session, lengths, count):
    """Greedily, from prompts of these lengths that are padded on the left. Gives the logits of every step."""
    mask = (np.arange(max(lengths)) >= max(lengths) - np.array(lengths)[:, None]).astype(np.int64)
    tokens, logits = ids(*mask.shape)["ids"], []
    for _ in range(count):
        logits.append(session({"ids": tokens, "mask": mask})["logits"])
        tokens, mask = logits[-1][:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    return {"logits": np.concatenate(logits, 1)}


def streaming(batch="batch"):
    """A state of a fixed size."""
    return parse(
        f"""(float[{batch},8] x, float[{batch},8] state) => (float[{batch},8] y, float[{batch},8] stateN) {{
            sum = Add(x, state)
            stateN = Tanh(sum)
            y = Neg(sum)
        }}"""
    )
