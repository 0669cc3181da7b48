"""Holds the code that runs under Triton: the relay in its stub, and the engine's process."""
