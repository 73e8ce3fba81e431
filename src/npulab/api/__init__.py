"""The public functions. They join the four layers, and always call the checker."""
