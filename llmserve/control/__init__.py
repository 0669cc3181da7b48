"""The control plane: discovery, loading, rollouts and supervision."""
