# Language models, with prefill, decode and perplexity.
models: [distilgpt2, gpt2]
precisions: [fp32, int8, w4g32, w4g32a8]
passes: [O3]
baselines: []
