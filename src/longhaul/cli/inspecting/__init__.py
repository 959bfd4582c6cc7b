"""What `longhaul inspect` finds in a source, and the config that it suggests."""
