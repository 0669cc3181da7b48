"""Holds TensorRT-LLM's contracts: its core model, its ensemble and BLS model, and its LLM API."""
