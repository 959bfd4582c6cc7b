"""Turns the arrays in users' files into samples: preparation steps, parts and splits."""
