"""Devices and their links, and the model of what work costs on them."""
