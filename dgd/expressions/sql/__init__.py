"""Expressions in SQL: the dialects, the query that holds them, and what columns and trees become."""
