"""How a model's outputs are scored, one task a file."""
