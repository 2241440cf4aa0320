"""Where rows come from and go to: arrays, files and generated data."""
