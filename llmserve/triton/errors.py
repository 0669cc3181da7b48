class TritonError(Exception):
    """Triton could not be found, started or reached, or it refused a call. One line."""
