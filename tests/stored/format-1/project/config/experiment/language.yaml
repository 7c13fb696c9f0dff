# Language models, with prefill, decode and perplexity.
models: [distilgpt2, gpt2]
precisions: [fp32, int8, w4g32]
passes: [O3]
baselines: []
