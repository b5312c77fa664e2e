"""Build models outside the zoo, to check that the gains are general. Needs what make_zoo.py needs.

Usage: make_extras.py OUTDIR [NAME...]
"""

import shutil
from pathlib import Path

import make_zoo as zoo
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from torch import nn


def regnet(path: Path) -> zoo.Inputs:
    """Grouped convolutions and squeeze-and-excitation."""
    config = hf.RegNetConfig(hidden_sizes=[48, 120, 336, 888], depths=[2, 4, 8, 2], groups_width=24, num_labels=1000)
    model = zoo.randomize(hf.RegNetForImageClassification(config), 224)
    return zoo.export(path, model, zoo.image(224), "logits", "torchscript")


def segformer(path: Path) -> zoo.Inputs:
    """Attention with strided keys, depthwise convolutions inside the MLPs, and bilinear resizes."""
    model = zoo.randomize(hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19)), 256)
    return zoo.export(path, model, zoo.image(256), "logits", "torchscript")


def wav2vec2(path: Path) -> zoo.Inputs:
    """Strided one-dimensional convolutions, and a grouped one of 128 taps."""
    model = hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=3))
    return zoo.export(path, model, {"input_values": torch.randn(1, 32_000)}, "last_hidden_state", "torchscript")


def decoder(path: Path) -> zoo.Inputs:
    """An image generator: transposed convolutions, group norms and a nearest-neighbour resize."""
    layers: list[nn.Module] = [nn.Conv2d(3, 256, 3, padding=1)]
    for channels, kernel in ((256, 4), (128, 2), (64, 4)):
        layers += [nn.ConvTranspose2d(channels, channels // 2, kernel, 2, kernel // 2 - 1)]
        layers += [nn.GroupNorm(8, channels // 2), nn.SiLU(), nn.Conv2d(channels // 2, channels // 2, 3, padding=1)]
    layers += [nn.Upsample(scale_factor=2), nn.Conv2d(32, 3, 3, padding=1)]
    return zoo.export_module(path, Single(nn.Sequential(*layers)), zoo.image(16), ["image"], "torchscript")


def minilm_int8(path: Path) -> zoo.Inputs:
    """The zoo's MiniLM as published with dynamic int8 quantization."""
    inputs = zoo.minilm(path)
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path)
    return inputs


class Single(nn.Module):
    """Returns a module's one result as a tuple."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.module(x),)


if __name__ == "__main__":
    zoo.BUILDERS = {builder.__name__: builder for builder in (regnet, segformer, wav2vec2, decoder, minilm_int8)}
    zoo.main()
