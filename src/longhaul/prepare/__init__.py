"""From the arrays in users' files to samples: steps, parts and splits."""
