# Quantization is simulated: values are rounded, and then multiplied in float.
base: O3
remove: [lower_integers, lower_narrow_floats]
