"""Renders conversations as prompts, and describes how models write tool calls and reasoning."""
