"""Scientific machine learning from a URL to a trained model and its predictions."""

__version__ = "0.1.0"
