"""Defines what a frontend and an engine exchange: tasks, deltas, the model card and errors."""
