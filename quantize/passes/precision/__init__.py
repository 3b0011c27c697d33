"""Chooses each op's bit width."""
