"""The store, where tasks keep their results: folders, receipts and leases."""
