"""Metric sources, their merge, and the frontend's own families."""
