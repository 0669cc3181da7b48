class TritonError(Exception):
    """Triton could not be found, started or reached, or it refused a call. One line."""


class TritonRefusal(TritonError):
    """The fault is the request's."""


class TritonUnavailable(TritonError):
    """Triton or the model has gone, or its queue is full. Another replica may do better."""
