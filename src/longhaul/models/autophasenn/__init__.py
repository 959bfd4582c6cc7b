"""AutoPhaseNN: from a 3D Bragg diffraction magnitude to the crystal."""
