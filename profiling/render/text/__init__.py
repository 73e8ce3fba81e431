"""Runs, models and verdicts as the text that the command line prints."""
