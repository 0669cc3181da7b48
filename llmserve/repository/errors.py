class RepositoryError(Exception):
    """A model or a repository cannot be used. The message is one line that says what to change."""
