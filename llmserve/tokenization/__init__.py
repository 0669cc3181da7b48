"""Text to token ids, and token ids back to text. Frontends and engines both use it."""
