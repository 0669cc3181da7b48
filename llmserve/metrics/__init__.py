"""Collects the frontend's, Triton's and the engines' metrics, and merges them into one scrape."""
