"""One folder for each model, which declares a `ModelSpec` as `MODEL`. See docs/extending.md."""
