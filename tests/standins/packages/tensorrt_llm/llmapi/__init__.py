"""Holds `LLM` and its arguments."""
