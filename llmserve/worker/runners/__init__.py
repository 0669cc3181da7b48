"""Stand in for Triton's native backends where it lacks them. Each becomes a backend's model.py."""
