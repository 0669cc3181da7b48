"""A server's settings and processes: wiring, listening, workers and signals."""
