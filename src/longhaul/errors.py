"""The one kind of error that users see without a traceback."""


class LonghaulError(Exception):
    """A fault that the user can cure. The message names the file or key, and the cure."""
