"""The URLs that stand for a folder or a file elsewhere. None may hold a credential, since runs print and store them."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from hydra_jax.base.errors import DataError

FORMS = "s3://BUCKET/PATH, gs://BUCKET/PATH, hf://OWNER/NAME or file:///PATH"
LOG_IN = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "hf": "set HF_TOKEN or run `hf auth login`",
}
# A password may have a slash in it, and a question mark alone is a glob.
_CREDENTIAL = re.compile(r"^[^/]*@|^[^/:]*:(?!\d+/).*@|[?#][\w.-]+=", re.DOTALL)


def scheme(spec: object) -> str | None:
    """A URL's scheme, or None for anything else."""
    found = re.match(r"([A-Za-z][\w+.-]*)://", spec) if isinstance(spec, str) else None
    return found[1] if found else None


def is_url(text: str) -> bool:
    """Of any kind, and even if `Path` has dropped one of its slashes."""
    return scheme(text) is not None or text.startswith(("gs:/", "s3:/", "hf:/", "http:/", "https:/"))


def refuse_credentials(spec: object, what: str = "The URL") -> None:
    kind = scheme(spec)
    if kind is not None and _CREDENTIAL.search(str(spec).partition("://")[2]):
        fix = LOG_IN.get(kind, f"use one of {FORMS}")
        raise DataError(f"{what} has a user, a password or a query, which logs would keep. Leave that out, and {fix}.")


def local_path(url: str) -> Path:
    """What a file:// URL names. Escapes are undone, as `Path.as_uri` makes them, unless the path exists as it is."""
    path = re.sub(r"^localhost/", "/", url.partition("://")[2])
    if not path.startswith(("/", "~")):
        raise DataError(f"{url} names a host, or is relative. Write file:///PATH, with three slashes.")
    as_given = Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    return as_given if os.path.lexists(as_given) else Path(unquote(str(as_given), errors="surrogateescape"))
