"""Runs models with transformers on the CPU, for machines without vLLM."""
