"""Expressions in SQL: the dialects, the query, and what columns and trees become in it."""
