"""Holds the control plane: discovery, loading, rollouts and supervision."""
