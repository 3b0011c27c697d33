"""Passes that bring a graph within what its target runs correctly."""
