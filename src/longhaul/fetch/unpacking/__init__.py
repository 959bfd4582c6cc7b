"""The internals of `decompress`: nested extraction, the output tree, limits and checkpoints."""
