"""A torch module of the user's, which knows nothing of longhaul."""
