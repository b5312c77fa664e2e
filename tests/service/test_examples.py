"""The examples that serve embeddings and generate text."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from huggingface_hub import hf_hub_download

import eaves
from tests.eaves.serving.models import CARRY, decoder, original_session

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_embedding_server_gives_a_text_one_vector_in_any_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    files = ["onnx/model.onnx", "tokenizer.json"]
    try:
        for file in files:
            hf_hub_download("Xenova/all-MiniLM-L6-v2", file, local_dir=tmp_path)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    dims = {"batch_size": [8], "sequence_length": [16]}
    (bundle,) = eaves.optimize(tmp_path / files[0], dims=dims, strict=True, compare=False).save(tmp_path / "m.eaves")
    client = TestClient(
        runpy.run_path(str(EXAMPLES / "embedding_server.py"))["make_app"](bundle, str(tmp_path / files[1]))
    )
    texts = ["I can't log in to my account", "How do I reset my password?", "When will my parcel arrive?"]
    vectors = np.array(client.post("/embed", json=texts * 3).json())
    assert (vectors[1:3] @ vectors[0]).round(2).tolist() == [0.59, 0.02]
    np.testing.assert_allclose(client.post("/embed", json=texts[1:2]).json(), vectors[7:8], atol=1e-6)


def test_the_text_generator_continues_each_prompt_of_a_batch_as_if_it_were_alone():
    generate = runpy.run_path(str(EXAMPLES / "text_generator.py"))["generate"]

    def renamed(step):
        """The small decoder has shorter names, and no positions."""
        return SimpleNamespace(session=lambda: lambda x: step({"ids": x["input_ids"], "mask": x["attention_mask"]}))

    dims, prompts = {"batch": 2, "new": [4], "past": "0..12"}, [[3, 1, 4, 1], [5, 9]]
    program = eaves.optimize(decoder(), dims=dims, carry=CARRY, verify=False, compare=False).compile()
    alone = [generate(renamed(original_session(1)), [prompt], 6)[0].tolist() for prompt in prompts]
    assert generate(renamed(program.session()), prompts, 6).tolist() == alone
