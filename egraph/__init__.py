"""Equality saturation: rules, costs and extraction."""
