"""Seeded simulations of the real protocol code. `python -m tests.simulation --help` runs more."""
