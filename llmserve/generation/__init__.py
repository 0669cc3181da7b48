"""Requests, prompts, constraints and the decoding of replies. No I/O."""
