"""Continue some prompts side by side, with the cache kept in a session.

    uv run ../benchmarks/make_served.py decoders/
    hf download HuggingFaceTB/SmolLM2-135M-Instruct tokenizer.json --local-dir decoders
    eaves optimize decoders/smollm2_generate.onnx smollm2.eaves --carry 'present.*=past_key_values.*' \\
        --dim batch=1,4 --dim new=1,64 --dim past=0..511
    python text_generator.py smollm2.eaves decoders/tokenizer.json "The capital of France is" "Once upon a time"
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import eaves


def generate(program: eaves.Program, prompts: list[list[int]], count: int) -> np.ndarray:
    """The most likely next token, `count` times. Shorter prompts are padded on the left."""
    longest, session = max(map(len, prompts)), program.session()
    ids = np.array([[0] * (longest - len(prompt)) + prompt for prompt in prompts], np.int64)
    mask = np.array([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], np.int64)
    tokens = []
    for _ in range(count):
        positions = (mask.cumsum(axis=1) - 1).clip(0)[:, -ids.shape[1] :]
        logits = session({"input_ids": ids, "attention_mask": mask, "position_ids": positions})["logits"]
        ids, mask = logits[:, -1:].argmax(axis=-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        tokens.append(ids)
    return np.concatenate(tokens, axis=1)


def main(bundle: str, tokenizer_file: str, *prompts: str, count: int = 32) -> None:
    tokenizer = Tokenizer.from_file(tokenizer_file).compile()
    tokens = generate(eaves.load(bundle), [list(tokenizer.encode(prompt).ids) for prompt in prompts], count)
    for prompt, row in zip(prompts, tokens, strict=True):
        print(prompt + tokenizer.decode(row), end="\n\n")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
