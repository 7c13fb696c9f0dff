"""One algorithm in each pair of files: its choices and its arguments, and its CUDA template."""
