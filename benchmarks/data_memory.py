"""Peak memory of the data pipeline on a corpus, and on one ten times as large.

    python benchmarks/data_memory.py --data CORPUS

The larger corpus is tried as ten times the files, and as one file with one row group, which is the hardest layout.
Each case reads the same number of tokens in a new process; the last reads three times as many.
"""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1]))

from hydra_jax.data import Batches, DataConfig, Tokenizer, open_corpus

ROWS, LENGTH = 128, 2048


def peak_megabytes(data: Path, tokenizer: Path, tokens: float) -> float:
    corpus = open_corpus(DataConfig(data=str(data)))
    with Batches(corpus, Tokenizer.load(tokenizer), rows=ROWS, length=LENGTH, steps=1, place=len) as batches:
        for _ in range(int(tokens / ROWS / LENGTH)):
            next(batches)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of parquet")
    parser.add_argument("--tokens", type=float, default=25e6, help="to read in each case")
    args = parser.parse_args()
    files = sorted(file for file in args.data.glob("*.parquet") if not file.name.startswith(("val", "test")))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        table = pa.concat_tables(pq.read_table(file, columns=["text"]) for file in files)
        for copies in (1, 10):
            (folder := root / f"{copies}x, many files").mkdir()
            for index, file in enumerate(files * copies):
                shutil.copyfile(file, folder / f"{index}.parquet")
            (folder := root / f"{copies}x, one row group").mkdir()
            whole = pa.concat_tables([table] * copies)
            pq.write_table(whole, folder / "all.parquet", row_group_size=len(whole), use_dictionary=False)
        tokenizer = root / "tokenizer.json"
        Tokenizer.train(open_corpus(DataConfig(data=str(args.data))).sample(16_000_000), 65_536).save(tokenizer)
        cases = [(f"{copies}x, {layout}", 1) for layout in ("many files", "one row group") for copies in (1, 10)]
        for name, times in [*cases, ("10x, many files", 3)]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak = pool.apply(peak_megabytes, (root / name, tokenizer, times * args.tokens))
            print(f"{name:>20}, {times * args.tokens / 1e6:3.0f}M tokens: {peak:6,.0f} MB at peak", flush=True)


if __name__ == "__main__":
    main()
