"""The config: reading its files, its typed settings, and their errors."""
