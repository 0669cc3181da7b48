"""Converts between text and token ids, for both frontends and engines."""
