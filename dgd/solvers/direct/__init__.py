"""Least squares, with any penalty, solved from its moments."""
