"""One file for each family of models. `base.Family` says what a family states."""
