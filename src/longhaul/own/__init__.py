"""Users' own Python: how the config names it, finding its files, and running it."""
