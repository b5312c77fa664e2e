"""Sentence embeddings over HTTP, for batches of texts of any length. No request waits for a compiler.

pip install huggingface_hub 'tokenizers>=1'
hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm
eaves optimize minilm/onnx/model.onnx minilm.eaves --dim batch_size=1..8 --dim sequence_length=1..128
python embedding_server.py minilm.eaves minilm/tokenizer.json
curl --json '["How do I reset my password?", "I forgot my login"]' http://127.0.0.1:8080/embed
"""

import sys

import numpy as np
import uvicorn
from fastapi import FastAPI
from tokenizers import Tokenizer

import eaves

MAX_BATCH = 8


def make_app(bundle: str, tokenizer_file: str) -> FastAPI:
    program, app = eaves.load(bundle), FastAPI()
    tokenizer = Tokenizer.from_file(tokenizer_file).compile()  # It cuts each text to 128 tokens.

    def embed_batch(texts: list[str]) -> np.ndarray:
        rows = [tokenizer.encode(text, padding=None).ids for text in texts]
        mask = np.arange(max(map(len, rows))) < np.array([len(row) for row in rows])[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        sums = program(inputs)["last_hidden_state"].sum(axis=1, where=mask[..., None])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    @app.post("/embed")
    def embed(texts: list[str]) -> list[list[float]]:
        batches = (texts[start : start + MAX_BATCH] for start in range(0, len(texts), MAX_BATCH))
        return [vector for batch in batches for vector in embed_batch(batch).tolist()]

    return app


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    uvicorn.run(make_app(*sys.argv[1:]), port=8080)
