class RepositoryError(Exception):
    """A model or a repository cannot be used as given. One line that says what to change."""
