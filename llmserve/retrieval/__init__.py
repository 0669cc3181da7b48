"""Runs beam search, and generative retrieval from a catalogue of items."""
