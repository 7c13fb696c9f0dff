source: hf:distilbert/distilgpt2
