"""Runs the benchmarks one after another, each in a process of its own, and writes their tables to one file.

    python benchmarks/run_all.py --official mamba_ssm-2.3.2.post1 --data CORPUS --run runs/tiny-sample

Without --official, the peer is left out. One that needs --data or --run is skipped without it. A benchmark that fails
does not stop the others.
"""

import argparse
import itertools
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

from hydra_jax.base.atomic import write

FOLDER = Path(__file__).resolve().parent
# DIR, CORPUS, RUN and OUT stand for --official, --data, --run and --out.
BENCHMARKS = {
    "scan": "scan.py --official DIR --packed",
    "lengths": "lengths.py --official DIR --out OUT",
    "mimo": "scan.py --official DIR --rank 4 --shapes 16x2048x24",
    "pointer": "pointer.py",
    "attention": "attention.py",
    "htm": "htm_kernels.py --no-tune",
    "step": "train_step.py --official DIR",
    "fp8": "train_step.py --official DIR --no-htm --matmul fp8",
    "hybrid": "train_step.py --pattern MMMA",
    "long-row": "train_step.py --batch 1 --length 131072 --rounds 1",
    "meshes": "absent_meshes.py",
    "decode": "decode.py --official DIR",
    "restart": "restart.py --preset base --data CORPUS",
    "kills": "kills.py",
    "teaching": "teaching.py RUN --data CORPUS",
    "data-throughput": "data_throughput.py --data CORPUS",
    "data-memory": "data_memory.py --data CORPUS",
    "transformers": "transformers_export.py --checkpoint RUN --torch .venv/torch",
    "nf12": "nf12.py --checkpoint RUN",
}


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--official", metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    parser.add_argument("--data", metavar="CORPUS", help="a folder of parquet")
    parser.add_argument("--run", help="a trained run's folder")
    parser.add_argument("--only", nargs="+", default=list(BENCHMARKS), choices=BENCHMARKS)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="the folder for tables.md")
    return parser.parse_args(argv)


def tables(printed: str) -> str:
    """Tables stay, JSON objects with the same keys become one, and other lines keep their spacing."""

    def keys(line):
        return list(json.loads(line)) if line.startswith('{"') else line.startswith("|")

    blocks, table = [], None
    for header, lines in itertools.groupby(printed.splitlines(), keys):
        if header is False:
            lines = [f"    {line}" for line in lines if line]
        elif header is not True:
            rows = [header, ["---"] * len(header), *(json.loads(line).values() for line in lines)]
            lines = ["| " + " | ".join(str(cell).replace("|", "/") for cell in row) + " |" for row in rows]
        text = "\n".join(lines)
        if header is True and table is not None and not re.search(r"^\|[-:| ]+$", text, re.MULTILINE):
            blocks[table] += f"\n{text}"  # More rows, after lines that a library printed between them.
        else:
            table = len(blocks) if header is True else table
            blocks.append(text)
    return "\n\n".join(filter(None, blocks))


def run(command: str, arguments) -> tuple[str, bool]:
    """A benchmark's part of the file, and whether it failed."""
    places = {"DIR": arguments.official, "CORPUS": arguments.data, "RUN": arguments.run, "OUT": str(arguments.out)}
    script, *words = (command if arguments.official else command.replace(" --official DIR", "")).split()
    if missing := [word for word in words if places.get(word, word) is None]:
        skipped = f"Skipped: it needs {' and '.join({'CORPUS': '--data', 'RUN': '--run'}[w] for w in missing)}."
        print(skipped)
        return skipped, False
    words = [places.get(word, word) for word in words]
    printed = ""
    with subprocess.Popen(
        [sys.executable, "-u", FOLDER / script, *words], stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            printed += line
    failure = f"\n\nIt failed with status {process.returncode}." if process.returncode else ""
    shown = shlex.join(["python", f"benchmarks/{script}", *words])
    return f"```sh\n{shown}\n```\n\n{tables(printed)}{failure}", bool(failure)


def main(argv=None):
    arguments, parts, failed = parse_arguments(argv), [], []
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        print(f"## {name}", flush=True)
        text, has_failed = run(BENCHMARKS[name], arguments)
        parts.append(f"## {name}\n\n{text}\n")
        failed += [name] * has_failed
        write(arguments.out / "tables.md", "\n".join(parts).encode())
    if failed:
        sys.exit(
            f"These failed, with the errors above: {', '.join(failed)}. {arguments.out / 'tables.md'} has the rest."
        )


if __name__ == "__main__":
    main()
