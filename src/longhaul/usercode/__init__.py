"""Users' Python code: how the config refers to it, which files it needs, and how it is run."""
