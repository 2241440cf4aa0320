"""Fits with absorbed effects, whose levels are too many to be terms."""
