"""Runs tasks on Triton's models, with one module for each tensor contract."""
