"""llama.cpp as a baseline: built for this CPU, and called in this process."""
