"""Locations, staged writes, archives and records."""
