"""Reading, running and rewriting ONNX graphs."""
