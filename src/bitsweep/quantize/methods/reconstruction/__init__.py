"""Fits a quantized model to the float one, block by block."""
