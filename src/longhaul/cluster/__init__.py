"""Outlasting allocations: a job's clock, its batch script, and following it to its end."""
