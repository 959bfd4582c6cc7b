"""The training loop and its checkpoints. It knows no model by name."""
