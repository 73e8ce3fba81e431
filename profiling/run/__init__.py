"""A run: its summary, its step trace, and the folder that stores them."""
