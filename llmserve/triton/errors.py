"""Defines the errors that finding, starting or calling a Triton can raise."""


class TritonError(Exception):
    """Triton could not be found, started or reached, or it refused a call."""


class TritonInvalidArgument(TritonError):
    """Triton refused a request as invalid."""


class TritonUnavailable(TritonError):
    """Triton or the model has gone, or its queue is full. Another replica may do better."""


class TritonRefused(TritonUnavailable):
    """A Triton is there, but it and this client disagree about TLS or a key."""
