"""Rules that restate an ONNX operator by others, one family a file."""
