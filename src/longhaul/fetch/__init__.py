"""Getting files: downloading them and unpacking them."""
