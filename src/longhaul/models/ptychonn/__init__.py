"""PtychoNN (Cherukara et al., 2020): a diffraction frame in, amplitude and phase out."""
