"""Writing and reading Triton model repositories."""
