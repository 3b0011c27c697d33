"""Writes a plan as a LiteRT flatbuffer, and checks the file against the simulation."""
