"""Ways to round weights onto their grid, one a file."""
