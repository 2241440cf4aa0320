"""`FittedModel`, and how it is made, used and stored. Nothing here knows scikit-learn."""
