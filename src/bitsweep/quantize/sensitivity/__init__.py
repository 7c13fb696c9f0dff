"""How much noise each rounding makes, and the table that shows it."""
