"""UNet: from an image to the class of each pixel."""
