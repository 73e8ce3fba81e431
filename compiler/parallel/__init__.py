"""Splits one model's graph over a `mesh` of devices."""
