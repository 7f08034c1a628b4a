"""The exceptions that callers are meant to catch."""


class HydraError(Exception):
    """A mistake in a setting, a folder or an input. Its message names the cause and the fix."""


class DataError(HydraError):
    """A mistake in the data or the tokenizer, or a bad file of theirs."""


class OutageError(DataError):
    """The Hub stayed out of reach. Nothing is wrong with the data, and the last position resumes."""


def check_format(what: object, found: object, newest: int) -> None:
    """Refuses something stored in a format that this release does not know."""
    if not isinstance(found, int):
        raise DataError(f"{what} has no format version: it is damaged, or HYDRA did not write it.")
    if found > newest:
        raise DataError(f"{what} has format version {found}, and this release reads up to {newest}. Upgrade hydra-jax.")
