"""Checks a machine and a repository for what would otherwise fail minutes into a load."""
