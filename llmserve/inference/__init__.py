"""Runs one request: admits it, prepares it, generates, verifies and retries."""
