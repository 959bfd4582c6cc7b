"""Users' files, as arrays."""
