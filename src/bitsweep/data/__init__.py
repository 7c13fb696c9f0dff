"""Image sets, preprocessing, and the inputs that calibrate and score a model."""
