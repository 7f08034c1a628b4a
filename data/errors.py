"""The exceptions that callers are meant to catch."""


class DataError(Exception):
    """A user's mistake or a bad file. The message names the cause and the fix."""


class OutageError(DataError):
    """The Hub stayed out of reach. Nothing is wrong with the data, and the last position resumes."""


def check_format(what: str, found: object, newest: int) -> None:
    """Refuses something stored in a format that this release does not know."""
    if not isinstance(found, int):
        raise DataError(f"{what} has no format version: it is damaged, or HYDRA did not write it.")
    if found > newest:
        raise DataError(f"{what} has format version {found}, and this release reads up to {newest}. Upgrade hydra-jax.")
