"""How the verify step compares a library with the ONNX file that it was compiled from."""
