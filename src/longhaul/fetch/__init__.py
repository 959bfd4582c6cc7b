"""Downloads and extracts files."""
