"""Registration of shapes that bend."""
