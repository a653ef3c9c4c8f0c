"""The one exception that the commands report without a traceback."""


class UserError(ValueError):
    """A mistake in the user's config, files or installation. The message names the cause and the fix."""
