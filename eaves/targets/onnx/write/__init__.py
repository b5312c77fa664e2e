"""From the tensor IR to ONNX nodes."""
