"""The e-graph: its record in Python, the egglog adapter, e-matching, analyses and saturation."""
