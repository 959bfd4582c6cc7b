"""Where tasks keep their work: folders, receipts and locks."""
