"""Readers that turn source models into graphs."""
