"""Reads users' files (NumPy, HDF5, MATLAB, TIFF, images and tables) as arrays."""
