"""scikit-learn's face of dgd, with the public docstrings."""
