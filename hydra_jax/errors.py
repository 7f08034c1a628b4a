"""The error for things that a user can put right."""


class HydraError(Exception):
    """A mistake in a setting, a folder or an input. Its message names the cause and the fix."""
