# The float model, as exported.
weights: null
activations: null
