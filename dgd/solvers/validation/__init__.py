"""Held-out errors for a path of penalties."""
