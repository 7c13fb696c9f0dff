"""One algorithm a file: its pattern, choices, cost and code."""
