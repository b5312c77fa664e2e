"""Eaves: a graph optimizer for ML models."""
