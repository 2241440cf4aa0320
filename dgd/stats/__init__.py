"""Totals over rows that merge: means, moments, gradients, metrics and counts."""
