"""Ways to minimise an `Objective`."""
