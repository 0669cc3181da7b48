"""What runs under Triton: the relay in its stub, and the engine process behind that."""
