"""Inputs for the scan, and its errors against the float64 recurrence."""

import contextlib
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulated_hopper

from hydra_jax.runtime.compilation import REPEATABLE
from pallas_kernels import backends
from pallas_kernels.common.reshaping import reshape
from pallas_kernels.mamba3 import ScanLayout, ScanState, ScanWeights, mamba3_reference, mamba3_scan

# Mean and spread of the raw dt and of the raw A.
REGIMES = {
    "typical": ((-3, 1), (0, 1)),
    "tiny_dt": ((-12, 1), (0, 1)),
    "huge_dt": ((8, 3), (0, 1)),
    "no_decay": ((-3, 1), (-3e4, 1)),
    "huge_decay": ((0, 0.3), (30, 5)),
    "huge_dt_weak_decay": ((8, 3), (-30, 5)),
    "wild": ((-2, 6), (0, 20)),
}
# Mean and spread of each weight.
WEIGHTS = {
    "dt_bias": (0, 0.5),
    "D": (0, 1),
    **dict.fromkeys(("B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o"), (0.5, 0.5)),
    **dict.fromkeys(("B_norm", "C_norm", "out_norm"), (1, 0.2)),
}


@dataclasses.dataclass(frozen=True)
class Case:
    layout: ScanLayout
    rows: int
    length: int
    regime: str = "typical"
    starts: tuple[int, ...] = ()  # in the first row; each later row has them one token later
    states: bool = False
    seed: int = 0

    def __str__(self):
        layout = self.layout
        extras = "-packed" * bool(self.starts) + "-states" * self.states + "-norm" * layout.output_norm
        extras += f"-rank{layout.rank}" * (layout.rank > 1) + f"-groups{layout.groups}" * (layout.groups > 1)
        return f"{self.rows}x{self.length}x{layout.heads}-{self.regime}{extras}"

    def inputs(self, dtype):
        """Returns (projection, weights, initial state) and the starts. The projection's values are exact in bf16."""
        rng, layout = np.random.default_rng(self.seed), self.layout
        projection = rng.standard_normal((self.rows, self.length, layout.width), np.float32)
        for name, (mean, spread) in zip(("dt", "A"), REGIMES[self.regime], strict=True):
            projection[..., layout.columns[name]] = mean + spread * projection[..., layout.columns[name]]

        def near(mean, spread, *shape):
            return np.float32(rng.normal(mean, spread, shape))

        weights = ScanWeights(**{name: near(*WEIGHTS[name], *shape) for name, shape in layout.weight_shapes.items()})
        if self.regime == "tiny_dt":
            weights = weights._replace(D=weights.D * 1e-4)  # D x must not hide the scan's error.
        shapes = jax.eval_shape(lambda: ScanState.zeros(self.rows, layout))
        state = ScanState(*(near(0, 1, *part.shape) for part in shapes)) if self.states else None
        starts = np.zeros((self.rows, self.length), bool)
        for row in range(self.rows):
            starts[row, [t + row for t in self.starts if t + row < self.length]] = True
        return (projection.astype(jnp.bfloat16).astype(dtype), weights, state), starts if self.starts else None


@functools.cache
def backend_scan(backend):
    """A backend, called like `mamba3_reference`. It computes a final state only if it is given an initial one."""

    def scan(*operands, starts=None, initial_state=None):
        options = {"starts": starts, "initial_state": initial_state, "backend": backend}
        if initial_state is None:
            return mamba3_scan(*operands, **options), None
        return mamba3_scan(*operands, **options, return_state=True)

    return scan


@contextlib.contextmanager
def on_cpu(backend):
    """Runs a GPU backend in its interpreter."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if backend == "pallas":
            stack.enter_context(simulated_hopper.interpreted())
        elif backend == "triton":
            stack.enter_context(pytest.importorskip("triton_harness").interpreting())
            stack.enter_context(backends.assuming("an interpreted A100", (8, 0)))
        yield


def compiled(function, long=False, tuned=False):
    """`jit`, with two static arguments, and the options that cost least on the default device.

    On a CPU, LLVM's optimisations pay only if the run is `long`, and one token is too little to share among threads.
    On a GPU it compiles as a training run does, unless XLA's own kernels are to be `tuned`.
    """
    if backends.default_device().platform != "cpu":
        options = {} if tuned else REPEATABLE
    elif long:
        options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    else:
        options = {"xla_backend_optimization_level": 0}
    return _jit(function, *options.items())


@functools.cache
def _jit(function, *options):
    return jax.jit(function, static_argnums=(0, 1), compiler_options=dict(options))


def values_and_gradients(scan, layout, starts, operands):
    def outputs(projection, weights, state):
        y, final = scan(projection, weights, layout, starts=starts, initial_state=state)
        if state is None:
            return {"y": y}
        # An angle near zero may come back near 2 pi, so it is compared as a point on the circle.
        angle = jnp.stack([jnp.cos(final.angle), jnp.sin(final.angle)])
        return {"y": y, "final.ssm": final.ssm, "final.angle": angle, "final.key": final.key, "final.x": final.x}

    def cotangent(value):  # Odd multiples of 1/32, which every dtype holds. A hash compiles faster than jax.random.
        bits = reshape(jnp.arange(1, value.size + 1, dtype=jnp.uint32), *value.shape)
        for _ in range(3):
            bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
        return ((bits >> 26).astype(value.dtype) - 31.5) / 16

    values, pullback = jax.vjp(outputs, *operands)
    return values, pullback(jax.tree.map(cotangent, values))


def evaluate(scan, case, dtype, **options):
    """Every output and every gradient of `scan` by name, in float64."""
    operands, starts = case.inputs(dtype)
    run = compiled(values_and_gradients, **options)
    results, (d_projection, d_weights, d_state) = jax.device_get(run(scan, case.layout, starts, operands))
    results |= {f"grad {name}": d_projection[..., span] for name, span in case.layout.columns.items()}
    results["grad spare columns"] = d_projection[..., case.layout.columns["angle"].stop :]
    results |= {f"grad {name}": getattr(d_weights, name) for name in case.layout.weight_shapes}
    if case.states:
        results |= {f"grad initial.{name}": value for name, value in d_state._asdict().items()}
    return {name: np.asarray(value, np.float64) for name, value in results.items()}


def reference_in_pieces(projection, weights, layout, *, starts, initial_state, piece=16):
    """The reference, recomputed piece by piece under `grad`, which would otherwise keep a state per token."""
    rows, length, _ = projection.shape
    if length % piece or length < 256:
        return mamba3_reference(projection, weights, layout, starts=starts, initial_state=initial_state)

    @jax.checkpoint
    def step(state, inputs):
        return mamba3_reference(inputs[0], weights, layout, starts=inputs[1], initial_state=state)[::-1]

    state = ScanState.zeros(rows, layout) if initial_state is None else initial_state
    pieces = jax.tree.map(lambda v: v.reshape(rows, -1, piece, *v.shape[2:]).swapaxes(0, 1), (projection, starts))
    state, y = jax.lax.scan(step, jax.tree.map(lambda v: v.astype(projection.dtype), state), pieces)
    return y.swapaxes(0, 1).reshape(rows, length, -1), state


@functools.lru_cache(maxsize=8)
def expected(case):
    updates = case.rows * case.length * case.layout.heads * case.layout.head_size * case.layout.state_size
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return evaluate(reference_in_pieces, case, np.float64, long=case.length > 1000 or updates > 2e7)


def relative_errors(results, truth):
    """Where the truth is exactly zero, anything else is an infinite error."""
    errors = {}
    for name, value in truth.items():
        error, size = np.linalg.norm(results[name] - value), np.linalg.norm(value)
        errors[name] = error / size if size else (0.0 if error == 0 else np.inf)
    return errors


def check(backend, case, dtype, draws=1, *, interpreted=False, transform=lambda scan: scan, tuned=False):
    cases = [dataclasses.replace(case, seed=seed) for seed in range(draws)]
    scan = transform(backend_scan(backend))
    with on_cpu(backend) if interpreted else contextlib.nullcontext():
        results = [evaluate(scan, draw, dtype, tuned=tuned) for draw in cases]
    pairs = zip(results, map(expected, cases), strict=True)
    errors = relative_errors(*jax.tree.map(lambda *values: np.stack(values), *pairs))
    gradients = {name: error for name, error in errors.items() if name.startswith("grad")}
    outputs = {name: error for name, error in errors.items() if name not in gradients}
    bounds = (1e-4, 1e-4) if dtype == jnp.float32 else (1e-2, 2e-2)
    for group, bound in zip((outputs, gradients), bounds, strict=True):
        worst = max(group, key=group.get)
        print(f"{backend} {np.dtype(dtype)} {case}: {worst} {group[worst]:.1e}")
        over = {name: float(error) for name, error in group.items() if not error < bound}
        assert not over, f"errors over {bound}: {over}"


def check_each(names, case, regimes=None, **options):
    """`check` in bfloat16. A backend compiles once for all regimes, and a regime's reference serves all backends."""
    failures = []
    for regime, backend in itertools.product(regimes or [case.regime], names):
        each = dataclasses.replace(case, regime=regime)
        try:
            check(backend, each, jnp.bfloat16, **options)
        except (AssertionError, backends.UnsupportedError) as error:
            failures.append(f"{backend} {each}: {error}")
    assert not failures, "\n".join(failures)
