"""Images a scan while it is being written: `longhaul watch`."""
