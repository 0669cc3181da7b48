"""The models on offer, and the run of one request."""
