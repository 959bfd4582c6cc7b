"""SABATH's manifests, turned into the settings of datasets and stages."""
