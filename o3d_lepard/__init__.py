"""Learned point cloud registration for Open3D."""
