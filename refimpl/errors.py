"""The one exception that a user can cause."""


class Error(Exception):
    """Bad input. The message is one line that names the cause and, where there is one, the remedy."""
