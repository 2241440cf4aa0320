"""Covariances and summaries of a fitted model."""
