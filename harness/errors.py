"""The one error that users see without a traceback."""


class CannotCheckError(Exception):
    """The gate could not run. The message names the file, the place and the remedy."""
