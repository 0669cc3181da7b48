"""Serves Anthropic's Messages protocol."""
