"""Reads Triton model repositories, and keeps their rollout files."""
