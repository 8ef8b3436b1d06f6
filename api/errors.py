"""The error that is meant for a person to read."""


class GpuyardError(Exception):
    """The message says what happened, to what, and what to do about it. It is shown without a traceback."""
