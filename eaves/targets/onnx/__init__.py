"""Target onnx: standard ONNX, priced for ONNX Runtime."""
