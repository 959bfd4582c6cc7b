"""Downloads a list of many small files in parallel, and stores them in a few tar files (packs)."""
