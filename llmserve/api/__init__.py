"""Serves HTTP. Each protocol has a folder, and what they share is here. Start at `app.py`."""
