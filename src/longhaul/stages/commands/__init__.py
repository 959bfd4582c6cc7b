"""Running users' shell commands, for their own stages and for success conditions."""
