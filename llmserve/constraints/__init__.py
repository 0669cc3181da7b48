"""Schemas and grammars: compiling them for guided decoding, and verifying the output."""
