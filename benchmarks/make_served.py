# /// script
# requires-python = ">=3.11"
# dependencies = ["huggingface-hub", "numpy", "onnx", "onnxruntime", "onnxscript", "torch>=2.9", "transformers>=5,<6"]
# ///
"""Build decoders as people serve them: with a dynamic batch, prompt and cache, named as Optimum names them.

Usage: make_served.py OUTDIR

    gpt2_generate.onnx      distilgpt2
    smollm2_generate.onnx   SmolLM2-135M-Instruct, a Llama-style decoder
"""

import sys
from pathlib import Path
from typing import Any

from make_zoo import DecodeStep, hf, torch  # In the environment that it sets up.

DECODERS = {"gpt2_generate": "distilbert/distilgpt2", "smollm2_generate": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class Step(DecodeStep):
    """torch.export takes dynamic shapes for a list more readily than for *args."""

    def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> Any:
        return super().forward(ids, mask, positions, *past)


def export_decoder(name: str, path: Path) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    slots = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.randn(2, heads, 5, config.hidden_size // config.num_attention_heads) for _ in slots]
    ids, mask = (torch.ones(2, width, dtype=torch.long) for width in (3, 8))
    new, total, old = {0: "batch", 1: "new"}, {0: "batch", 1: "total"}, {0: "batch", 2: "past"}
    torch.onnx.export(
        Step(model).eval(),
        (ids, mask, torch.arange(5, 8).repeat(2, 1), past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{slot}" for slot in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=(new, total, new, [old for _ in slots]),
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for stem, source in DECODERS.items():
        export_decoder(source, folder / f"{stem}.onnx")
