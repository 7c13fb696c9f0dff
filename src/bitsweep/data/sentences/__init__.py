"""Tables of texts, with or without labels, and the tokens that a model gets of them."""
