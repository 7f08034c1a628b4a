"""Times the scan against the length of a row, for every implementation, and writes a table and a plot.

    python benchmarks/lengths.py --official mamba_ssm-2.3.2.post1

The number of tokens stays fixed, so longer rows are fewer. All implementations get the same inputs, and scan.py says
what each time covers. `mamba3-jax` takes part if it is installed, with its mixer's two projections taken out. The floor
is the time to move the op's inputs and outputs once, at the bandwidth of a copy that is timed here.
"""

import argparse
import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import scan  # First, since it sets the path and shares the GPU with torch.

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from timing import milliseconds

from pallas_kernels.mamba3 import ScanLayout

PASSES = ("Forward", "With backward")
FLOOR = "floor"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--official", type=Path, metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    parser.add_argument("--autotune", action="store_true", help="tune the official kernels here, which takes minutes")
    parser.add_argument(
        "--backends", nargs="+", default=["pallas", "triton", "xla"], choices=["pallas", "triton", "xla"]
    )
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 2048, 8192, 32768])
    parser.add_argument("--tokens", type=int, default=32768, help="rows times length")
    parser.add_argument("--heads", type=int, default=24)
    parser.add_argument("--out", type=Path, default=Path("runs/lengths"), help="the folder for the table and the plot")
    arguments = parser.parse_args()
    if uneven := [length for length in arguments.lengths if length < 1 or arguments.tokens % length]:
        parser.error(f"each length must divide --tokens ({arguments.tokens}), and {uneven[0]} does not")
    return arguments


def mamba3_jax_scan(layout, inputs):
    """That package's scan as a function like ours, and the inputs with B and C in its order of channels."""
    from flax import nnx
    from mamba3_jax import Mamba3Config, Mamba3Mixer

    config = Mamba3Config(hidden_size=layout.heads * layout.head_size // 2)

    def forward(projection, weights, _):
        mixer = Mamba3Mixer(config, 0, rngs=nnx.Rngs(0))
        mixer.in_proj = mixer.out_proj = nnx.data(jax.tree_util.Partial(lambda x: x))
        mixer.dt_bias[...], mixer.D[...] = weights.dt_bias, weights.D
        mixer.B_bias[...], mixer.C_bias[...] = weights.B_bias[:, None], weights.C_bias[:, None]
        mixer.B_norm.weight[...], mixer.C_norm.weight[...] = weights.B_norm, weights.C_norm
        return mixer(projection)[0].astype(projection.dtype)

    projection, weights, *rest = inputs
    turning = 2 * layout.angles
    channels = np.concatenate([np.arange(turning).reshape(2, -1).T.ravel(), np.arange(turning, layout.state_size)])
    columns = np.arange(layout.columns["angle"].stop)
    for name in "BC":
        columns[layout.columns[name]] = layout.columns[name].start + channels
    ordered = {name: getattr(weights, name)[..., channels] for name in ("B_bias", "C_bias", "B_norm", "C_norm")}
    return forward, (projection[..., columns], weights._replace(**ordered), *rest)


def floor(layout, tokens):
    """Forward reads the projection and writes y. Backward reads it again, and y's gradient, and writes its own."""
    array, copy = jnp.zeros((4, tokens, layout.width), jnp.bfloat16), jax.jit(jnp.negative)
    per_byte = milliseconds(lambda: copy(array), launches=10) / (2 * array.nbytes)
    projection, y = (2 * tokens * size for size in (layout.columns["angle"].stop, layout.heads * layout.head_size))
    return [per_byte * (projection + y), per_byte * (3 * projection + 2 * y)]


def measure(arguments, layout):
    """Yields a length, an implementation, its two times, and how far its y is from the first implementation's."""
    official_scan = None
    if arguments.official:
        import official

        official_scan = official.load(arguments.official, autotune=arguments.autotune)
    inputs = {length: scan.make_inputs(arguments.tokens // length, length, layout) for length in arguments.lengths}
    cases = {
        (length, name): (scan.our_scan(name, layout), inputs[length])
        for name in arguments.backends
        for length in inputs
    }
    if importlib.util.find_spec("mamba3_jax"):
        cases |= {(length, "mamba3-jax"): mamba3_jax_scan(layout, inputs[length]) for length in inputs}
    else:
        print("mamba3-jax is not installed, so it is left out", file=sys.stderr)
    firsts = {}

    def compared(length, name, y, *figures):
        first = firsts.setdefault(length, y)
        return length, name, figures[:2], float(np.linalg.norm(y - first) / np.linalg.norm(first))

    for length in inputs if official_scan else []:
        yield compared(length, "official", *scan.time_official(official_scan, layout, inputs[length]))
    with ThreadPoolExecutor() as pool:  # No timing runs beside a compilation, and one that fails raises in its turn.
        programs = {case: pool.submit(scan.compile_both, *cases[case]) for case in cases}
    for (length, name), (_, operands) in cases.items():
        is_slow = name not in ("pallas", "triton")
        yield compared(length, name, *scan.time_programs(*programs[length, name].result(), operands, is_slow=is_slow))


def row(result, least):
    length, name, times, difference = result
    cells = " | ".join(f"{time:.3f} ms ({time / bound:.1f} floors)" for time, bound in zip(times, least, strict=True))
    return f"| {length:,} | {name} | {cells} | {difference:.1e} |"


def table(results, least, title):
    lines = [title, "", "| Length | Kernels | Forward | With backward | y differs by |", "|--:|---|--:|--:|--:|"]
    lines.append(f"| any | {FLOOR} | {least[0]:.3f} ms | {least[1]:.3f} ms | |")
    return "\n".join([*lines, *(row(result, least) for result in sorted(results, key=lambda result: result[0]))])


def plot(results, least, title):
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    lengths = sorted({length for length, *_ in results})
    for index, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for name in dict.fromkeys(name for _, name, *_ in results):
            points = sorted((length, times[index]) for length, other, times, _ in results if other == name)
            axes.plot(*zip(*points, strict=True), marker="o", label=name)
        axes.axhline(least[index], color="gray", linestyle="--", label=FLOOR)
        axes.set(title=PASSES[index], xscale="log", yscale="log", xlabel="Tokens per row")
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set_xticks([], minor=True)
    figure.axes[0].set_ylabel("Milliseconds")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def main():
    arguments = parse_arguments()
    layout = ScanLayout(arguments.heads)
    title = f"{jax.devices()[0].device_kind}, jax {jax.__version__}: {arguments.tokens:,} tokens, {layout.heads} heads"
    least, results = floor(layout, arguments.tokens), []
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(table(results, least, title), flush=True)
    for result in measure(arguments, layout):  # Written as they come, in case a later one fails or runs out of time.
        results.append(result)
        print(row(result, least), flush=True)
        (arguments.out / "results.json").write_text(json.dumps({"title": title, FLOOR: least, "results": results}))
        (arguments.out / "table.md").write_text(table(results, least, title) + "\n")
        if result[0] == arguments.lengths[-1]:
            plot(results, least, title).savefig(arguments.out / "plot.png", dpi=130)
    print(f"\nThe table and the plot are in {arguments.out}.")


if __name__ == "__main__":
    main()
