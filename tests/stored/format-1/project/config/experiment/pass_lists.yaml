# What each pass list buys. Stock TVM takes seconds an image, so few images are scored.
passes: [O0, O1, O2, O3, tuned]
dataset:
  limit: 32
