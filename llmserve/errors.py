"""The error that a command reports in one line, with no traceback."""


class UsageError(Exception):
    """The settings, or this machine, do not allow what was asked."""
