"""Finds, runs and calls a Triton. This package knows tensors, and nothing of prompts."""
