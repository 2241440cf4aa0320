"""One loss per file. `base.Loss` says what a loss provides."""
