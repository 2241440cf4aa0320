"""Schemas, tiles, sources and reductions: what every layer knows of data."""
