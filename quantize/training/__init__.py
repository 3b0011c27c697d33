"""Fine-tuning a simulation, with labels or without."""
