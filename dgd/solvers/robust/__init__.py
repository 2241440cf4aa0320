"""Solvers for losses that grow like |r|: quantile and Huber regression."""
