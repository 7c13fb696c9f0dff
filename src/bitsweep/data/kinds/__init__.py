"""The kinds of sample that a model can take. `table` lists them."""
