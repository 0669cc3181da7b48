"""Compiles schemas and grammars for guided decoding, and verifies output against them."""
