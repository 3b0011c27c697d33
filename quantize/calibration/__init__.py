"""Sets a plan's ranges from samples, and tunes its weights to them."""
