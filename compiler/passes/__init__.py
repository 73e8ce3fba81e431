"""Rewrites from one graph to another that computes the same."""
