"""The intermediate representation: plain data that is rewritten, simulated and saved."""
