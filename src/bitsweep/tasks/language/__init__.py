"""Causal language models: perplexity, and the text of prompts and their continuations."""
