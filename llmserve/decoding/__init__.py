"""Turns an engine's deltas into the events that every API encodes."""
