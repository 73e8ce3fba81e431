"""Turns a model's graph into the graph of one training step."""
