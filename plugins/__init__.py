"""Open3D-shaped functions."""
