"""Loads and unloads LoRA adapters while an engine runs."""
