"""Scientific machine learning from a URL to a trained model and its predictions."""
