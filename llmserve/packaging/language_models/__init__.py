"""Holds the recipes for language models."""
