"""ONNX: `load` opens a file, `reader` turns it into the tensor IR, and `write` goes back."""
