"""Holds Python backends that stand in for the native ones that a Triton lacks."""
