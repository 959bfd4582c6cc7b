"""The parts of `decompress`: walking down the layers, the tree of files, and its checkpoint."""
