"""Lists of addresses: many small files, fetched side by side and kept in a few packs."""
