"""Gathers the long race's text from Debian 12's packages: `python experiments/debian_corpus.py FOLDER`.

It needs `apt-get` and `dpkg-deb`, and installs nothing. The text keeps its packages' licences.
"""

import argparse
import gzip
import io
import random
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

# A package is one work, so validation shares none with training.
VALIDATION = "git-doc cmake-doc python3-twisted libeigen3-dev libruby3.1 octave-common"
TRAINING = """
    acl2-books-source ansible emacs-el erlang-src fpc-source-3.2.2 gap-libs golang-1.19-src libboost1.74-dev
    libcgal-dev libpython3.11-stdlib libpython3.11-testsuite linux-doc-6.1 llvm-14-doc mediawiki perl-doc
    perl-modules-5.36 python3-astropy python3-neutron python3-nova python3-pandas python3-sage python3-scipy
    python3-sklearn python3-sympy python3.11-doc racket-common rust-src sbcl-source texlive-latex-extra vim-runtime
    wordpress
"""
SUFFIXES = re.compile(r"\.(txt|md|pod|el|erl|gi|go|h|hpp|lisp|m|pas|php|pm|pp|py|pyx|rb|rkt|rs|sty)(\.gz)?$")
SMALLEST, LARGEST = 1_000, 300_000
VALIDATION_BYTES, TRAINING_BYTES = 500_000, 64_000_000
"""The most that one package gives."""
LONG_LINE, SHARDS = 40, 16


def texts_in(archive: bytes) -> Iterator[str]:
    """The manuals and source files of a package's tar archive, but for those that are mostly numbers or long lines."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if not member.isfile() or not SUFFIXES.search(member.name):
                continue
            content = tar.extractfile(member).read()
            text = (gzip.decompress(content) if member.name.endswith(".gz") else content).decode(errors="replace")
            is_generated = len(text) > 120 * text.count("\n") or sum(map(text.count, "0123456789")) > 0.1 * len(text)
            if SMALLEST <= len(text) <= LARGEST and "\ufffd" not in text and not is_generated:
                yield text


def new_texts(texts: Iterable[str], seen: set[int], most_bytes: int) -> Iterator[str]:
    """Leaves out each text of whose long lines more than half are in `seen`, to which it adds the others' lines."""
    for text in texts:
        lines = {hash(line) for line in map(str.strip, text.splitlines()) if len(line) >= LONG_LINE}
        if 2 * len(lines - seen) > len(lines):
            if (most_bytes := most_bytes - len(text.encode())) < 0:
                return
            seen |= lines
            yield text


def download(package: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "-qq", "download", package], cwd=folder, check=True)
        return subprocess.check_output(["dpkg-deb", "--fsys-tarfile", *Path(folder).iterdir()])


def gather(packages: list[str], seen: set[int], most_bytes: int) -> list[str]:
    rng, gathered = random.Random(0), []
    for package in packages:
        texts = list(texts_in(download(package)))
        kept = list(new_texts(rng.sample(texts, len(texts)), seen, most_bytes))
        print(f"{package}: {len(kept):,} of {len(texts):,} files, {sum(map(len, kept)):,} characters", file=sys.stderr)
        gathered += kept
    return rng.sample(gathered, len(gathered))


def write(folder: Path) -> None:
    folder.mkdir(parents=True)
    seen: set[int] = set()  # Validation goes first, so training keeps no copy of it.
    splits = ("validation", VALIDATION, VALIDATION_BYTES, 1), ("train", TRAINING, TRAINING_BYTES, SHARDS)
    for split, packages, most_bytes, shards in splits:
        texts = gather(packages.split(), seen, most_bytes)
        for shard in range(shards):
            table, path = pa.table({"text": texts[shard::shards]}), folder / f"{split}-{shard:02}.parquet"
            parquet.write_table(table, path, row_group_size=256, compression="zstd", compression_level=12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the parquet files; it must not exist")
    try:
        write(parser.parse_args().folder)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
