"""Translating SABATH's manifests into dataset settings and shell stages."""
