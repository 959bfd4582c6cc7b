"""Reading, merging and validating config files."""
