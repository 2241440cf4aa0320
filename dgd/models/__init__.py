"""The estimators, and what they print and save."""
