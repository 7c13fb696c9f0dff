"""Changes that leave the float result as it is, and make a model easier to quantize."""
