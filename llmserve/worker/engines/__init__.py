"""Holds one module for each engine in `worker/engine_table.py`, and the parts that they share."""
