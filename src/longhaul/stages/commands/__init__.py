"""Runs users' shell commands, for user-defined stages and success checks."""
