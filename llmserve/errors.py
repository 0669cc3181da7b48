"""Defines the errors that a command reports in one line, with no traceback."""


class UsageError(Exception):
    """The settings, or this machine, do not allow what was asked."""


class RepositoryError(UsageError):
    """A model or a repository cannot be used. The message is one line that says what to change."""


def join_errors(errors: dict[str, str]) -> str:
    return "; ".join(f"{name}: {error}" for name, error in errors.items())
