"""Many scans into one frame."""
