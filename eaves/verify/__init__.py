"""Checking a result against the original model."""
