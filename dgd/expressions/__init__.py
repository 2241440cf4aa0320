"""One tree of row-wise expressions for conditions and formulas: parse, evaluate, SQL."""
