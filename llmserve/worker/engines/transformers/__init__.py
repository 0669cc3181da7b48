"""The engine for machines without vLLM: transformers, on the CPU."""
