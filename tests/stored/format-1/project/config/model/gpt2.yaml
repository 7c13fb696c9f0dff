source: hf:openai-community/gpt2
