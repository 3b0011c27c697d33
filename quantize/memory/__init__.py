"""Counts the RAM that a file needs on a microcontroller, and rewrites the file to need less."""
