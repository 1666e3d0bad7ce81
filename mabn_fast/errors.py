"""The one error that commands report without a traceback."""


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause."""
