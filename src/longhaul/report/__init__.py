"""Results for people: figures, images and the report page."""
