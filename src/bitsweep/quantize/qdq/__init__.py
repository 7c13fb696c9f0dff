"""Writes a quantized model as a standard ONNX graph."""
