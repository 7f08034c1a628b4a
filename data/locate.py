"""From a source's name to its files, wherever they are."""

from .blend import Blend
from .errors import DataError
from .files import Listing, list_local


def locate(blend: Blend, outage_seconds: float, revisions: dict[str, str]) -> list[Listing]:
    """Lists every entry of a blend. Hub datasets are read at the commit in `revisions`, which gains those it lacks."""
    listings = []
    for entry in blend.entries:
        if entry.path.startswith("hf://"):
            from .hub import Hub

            listings.append(Hub(outage_seconds).list_dataset(entry.path, revisions))
        elif "://" in entry.path:
            raise DataError(f"Cannot read {entry.path}. Download it, or give hf://datasets/OWNER/NAME for the Hub.")
        else:
            listings.append(list_local(entry.path))
    return listings
