"""Finding in seconds what would otherwise fail minutes into a load."""
