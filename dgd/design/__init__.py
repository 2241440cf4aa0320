"""From a table's columns to a model's terms."""
