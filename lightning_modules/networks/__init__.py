"""The networks, and the geometry that is exported with them."""
