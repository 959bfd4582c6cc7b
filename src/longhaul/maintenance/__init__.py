"""Store maintenance: task status, reasons to run, verification, and garbage collection."""
