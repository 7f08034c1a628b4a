"""Peak memory of the data pipeline, as the corpus grows or as a blend gains sources.

    python benchmarks/data_memory.py --data CORPUS                   # the corpus, and one ten times as large
    python benchmarks/data_memory.py --data CORPUS --sources 5 50    # blends, with one of its files for each source

Both are also tried with the corpus in one row group, which is the hardest layout. Each case reads the same number of
tokens in a new process, and then lets the buffers fill. The last of the first kind reads three times as many.
"""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1]))

from hydra_jax.data import Batches, DataConfig, Tokenizer, open_corpus

ROWS, LENGTH = 128, 2048

type Case = tuple[str, Path, int]  # its name, its data, and how many times `--tokens` it reads


def measure(data: Path, tokenizer: Path, tokens: float) -> str:
    corpus = open_corpus(DataConfig(data=str(data)))
    with Batches(corpus, Tokenizer.load(tokenizer), rows=ROWS, length=LENGTH, steps=1, place=len) as batches:
        for _ in range(int(tokens / ROWS / LENGTH)):
            next(batches)
        cpu = 0.0
        while time.process_time() - cpu > 0.01:  # The buffers are full once the threads are idle.
            cpu = time.process_time()
            time.sleep(1)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return f"{int(status['VmHWM'].split()[0]) * 1024 / 1e6:6,.0f} MB at peak, {cpu:.0f} CPU-seconds"


def one_row_group(files: list[Path], path: Path) -> Path:
    table = pa.concat_tables(pq.read_table(file, columns=["text"]) for file in files)
    pq.write_table(table, path, row_group_size=len(table), use_dictionary=False)
    return path


def larger_corpora(files: list[Path], root: Path) -> Iterator[Case]:
    for copies in (1, 10):
        yield f"{copies}x, one row group", one_row_group(files * copies, root / "all.parquet"), 1
        (folder := root / str(copies)).mkdir()
        for index, file in enumerate(files * copies):
            shutil.copyfile(file, folder / f"{index}.parquet")
        yield f"{copies}x, many files", folder, 1
    yield "10x, many files", folder, 3


def blends(files: list[Path], root: Path, counts: list[int]) -> Iterator[Case]:
    for layout, paths in [("a file", files), ("one row group", [one_row_group(files, root / "all.parquet")])]:
        for count in counts:
            lines = (f"sources.{i} = {{ path = '{paths[i % len(paths)]}', weight = 1 }}\n" for i in range(count))
            (root / "blend.toml").write_text("".join(lines))
            yield f"{count} sources, {layout} each", root / "blend.toml", 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of parquet")
    parser.add_argument("--tokens", type=float, default=25e6, help="to read in each case")
    parser.add_argument("--sources", type=int, nargs="+", help="measure blends of this many sources")
    args = parser.parse_args()
    files = sorted(file for file in args.data.resolve().glob("*.parquet") if not file.name.startswith(("val", "test")))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        tokenizer = root / "tokenizer.json"
        Tokenizer.train(open_corpus(DataConfig(data=str(args.data))).sample(16_000_000), 65_536).save(tokenizer)
        for name, data, times in blends(files, root, args.sources) if args.sources else larger_corpora(files, root):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                result = pool.apply(measure, (data, tokenizer, times * args.tokens))
            print(f"{name:>30}, {times * args.tokens / 1e6:3.0f}M tokens: {result}", flush=True)


if __name__ == "__main__":
    main()
