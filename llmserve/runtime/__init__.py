"""Declares a server's settings, and runs its processes: listeners, workers and signals."""
