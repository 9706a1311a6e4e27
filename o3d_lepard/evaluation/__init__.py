"""Recall, errors and times on folders of scans with known poses."""
