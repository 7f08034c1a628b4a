"""Generation on the device: the prompts go through the scan in pieces, then a loop steps through blocks of tokens."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import NDArray

from hydra_jax.htm import Mixture, long_term
from hydra_jax.htm.tally import Tally
from hydra_jax.inference.sampling import Sampler
from hydra_jax.model import LanguageModel, decoding
from hydra_jax.model.language_model import State, prompt
from hydra_jax.model.roles import narrowed
from hydra_jax.runtime.compilation import REPEATABLE

PIECES = (64, 256, 1024)  # The only lengths that a prefill compiles for.
EXACT_PIECES = (1, 8, *PIECES)  # For the middle of a document, where there can be no padding.
MAX_ROWS = 128
MAX_PIECE_TOKENS = 1 << 16  # In all the rows of one piece, which sets a prefill's memory.
FREE_PADDING = 1 << 13  # Reading this many tokens costs less than another batch would.
MAX_BLOCK = 128
WATCHED_BLOCK = 8  # Tokens between looks at the text, to print it or to find a stop string.
NO_TOKEN = -1
DECODING = REPEATABLE | {
    # With one row, the first would take each projection from cuBLAS and make it two slow elementwise kernels.
    # The second would join two matrices at every token.
    "xla_disable_hlo_passes": "dot-strength-reduction,dot-merger",
    # The whole loop is one CUDA graph, so no token waits for the host, and independent kernels run side by side.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


class Context(NamedTuple):
    """Each row's newest token, and all that the model keeps of those before it."""

    token: Int[Array, " rows"]
    start: Bool[Array, " rows"]
    state: State | None


def most_rows(model: LanguageModel, prompts: Sequence[NDArray[np.int32]], count: int) -> int:
    """The rows of a batch, which are fewer if each may need a long-term memory of its own."""
    if not model.outgrows_window(max(map(len, prompts), default=0) + count):
        return MAX_ROWS
    return min(MAX_ROWS, long_term.rows_that_fit(model.memories.capacity))


def batches(prompts: Sequence[NDArray[np.int32]], rows: int = MAX_ROWS) -> Iterator[list[int]]:
    """The prompts' indices, in batches of bounded size and similar length.

    If one batch cannot hold them all, each has a power of two of rows, so that few shapes compile. The last repeats
    prompts to get there.
    """
    widths = np.array([max(sum(_pieces(len(ids))), PIECES[0]) for ids in prompts])
    waiting = np.argsort(-widths, kind="stable")
    while len(waiting):
        own = widths[waiting[:rows]][: MAX_PIECE_TOKENS // min(int(widths[waiting[0]]), PIECES[-1])]
        count = int(np.sum(np.cumsum(own[0] - own) <= np.cumsum(own) // 2 + FREE_PADDING))
        if count < len(prompts):
            count = 1 << ((count - 1).bit_length() if count == len(waiting) else count.bit_length() - 1)
        yield sorted(np.resize(waiting[:count], count).tolist())
        waiting = waiting[count:]


def generate(
    model: LanguageModel,
    prompts: Sequence[NDArray[np.int32]],
    count: int,
    sampler: Sampler,
    *,
    bos: int,
    ends: tuple[int, ...] = (NO_TOKEN, NO_TOKEN),
    block: int = MAX_BLOCK,
) -> Iterator[NDArray[np.int32]]:
    """Up to `count` new ids after each prompt, as arrays of [rows, at most `block`]. It works one array ahead.

    The prompts run as one batch. `bos` starts a document. The ids stop early once every row has had one of `ends`.
    """
    if not prompts or not count:
        return
    # `_decode` narrows a small model sooner than Python could. Either copy is safe from later teaching.
    model = copy.copy(model) if decoding.uses_matvec(model, len(prompts)) else narrowed(model, model.dtype)
    context = prefill(model, prompts, bos, max(map(len, prompts)) + count)
    yield from decode(model, context, count, sampler, bos=bos, ends=ends, block=block)


def decode(
    model: LanguageModel, context: Context, count: int, sampler: Sampler, *, bos: int, ends: tuple[int, ...], block: int
) -> Iterator[NDArray[np.int32]]:
    """`generate`, from a context, whose arrays it uses up."""

    def launches(context: Context) -> Iterator[Array | None]:
        ended = context.start & False  # On its device, like the later ones, so that one program serves all.
        for first in range(0, count, block):
            size = min(block, count - first)
            context, ended, new = _decode(model, context, sampler, ended, bos, ends, first, size)
            new.copy_to_host_async()
            yield new
        yield None

    # The next block is launched before this one is read, so that the device never waits for Python.
    ended = np.zeros(len(context.token), bool)
    for new, _ in itertools.pairwise(launches(context)):
        ids = np.asarray(new)
        ids = ids[:, ids[0] != NO_TOKEN]
        yield ids
        ended = ended | np.isin(ids, ends).any(axis=1)
        if ended.all():
            return


def prefill(model: LanguageModel, prompts: Sequence[NDArray[np.int32]], bos: int, reach: int | None = None) -> Context:
    """The context whose newest tokens are the prompts' last. Its rows may grow to `reach` tokens."""
    # With the padding and the odd piece on the left, a prompt is cut at the same places whatever else is in the batch.
    sizes = _pieces(max(map(len, prompts)))
    tokens = np.stack([np.pad(ids, (sum(sizes) + 1 - len(ids), 0), constant_values=NO_TOKEN) for ids in prompts])
    starts = (tokens == bos) | np.pad(tokens[:, :-1] == NO_TOKEN, ((0, 0), (1, 0)), constant_values=True)
    context: Context = _begin(model, tokens[:, -1], starts[:, -1], model.outgrows_window(reach))
    for size, stop in zip(sizes, np.cumsum(sizes), strict=True):
        context = _read(model, context, tokens[:, stop - size : stop], starts[:, stop - size : stop])
    return context


def extended(model: LanguageModel, context: Context, ids: Sequence[int], bos: int) -> Context:
    """A copy of a context of one row, with `ids` after its newest token."""
    tokens = np.array([[context.token.item(), *ids]], np.int32)
    starts = np.hstack([[[context.start.item()]], tokens[:, 1:] == bos])
    context, done = _copy(Context(tokens[:, -1], starts[:, -1], context.state)), 0  # type: ignore[arg-type]
    while done < len(ids):
        size = max(size for size in EXACT_PIECES if size <= len(ids) - done)
        context = _read(model, context, tokens[:, done : done + size], starts[:, done : done + size])
        done += size
    return context


def _pieces(length: int) -> list[int]:
    """The sizes in which all but the last token of a prompt are read."""
    whole, rest = divmod(length - 1, PIECES[-1])
    return [min(size for size in PIECES if size >= rest)] * bool(rest) + [PIECES[-1]] * whole


def step(model: LanguageModel, context: Context) -> tuple[Float[Array, "rows vocab"], State | None]:
    """The logits after the newest token, and the state that has read it."""
    output = model.forward(prompt(context.token[:, None], context.start[:, None]), context.state)
    parts = [part for part in output.mixture if isinstance(part, Mixture)]  # Given a state, the pointer's is one too.
    logits = decoding.logits(model, output.features)
    return (Tally.of(parts).log_probabilities(logits) if parts else logits)[:, 0], output.state


@jax.jit(static_argnames="long", keep_unused=True)  # So that the context lies where the model does.
def _begin(model: LanguageModel, token: Int[Array, " rows"], start: Bool[Array, " rows"], long: bool = True) -> Context:
    return Context(token, start, model.initial_state(len(token), None if long else 0))


@jax.jit
def _copy(context: Context) -> Context:
    copied: Context = jax.tree.map(jnp.copy, context)
    return copied


@jax.jit(donate_argnames="context", compiler_options=REPEATABLE)
def _read(
    model: LanguageModel, context: Context, tokens: Int[Array, "rows length"], starts: Bool[Array, "rows length"]
) -> Context:
    """Reads tokens that come before the newest."""
    return context._replace(state=model.forward(prompt(tokens, starts), context.state).state)


@jax.jit(donate_argnames="context", compiler_options=DECODING)
def _decode(
    model: LanguageModel,
    context: Context,
    sampler: Sampler,
    ended: Bool[Array, " rows"],
    bos: int,
    ends: tuple[int, ...],
    first: int,
    size: int,
) -> tuple[Context, Bool[Array, " rows"], Int[Array, "rows block"]]:
    """New tokens `first` to `first + size`, or until all rows have ended, with `NO_TOKEN` after them."""
    model = decoding.prepared(model, len(ended))

    def is_unfinished(carry: tuple[Array, Array, Context, Array]) -> Array:
        index, ended, *_ = carry
        return (index < size) & ~ended.all()

    def advance(carry: tuple[Array, Array, Context, Array]) -> tuple[Array, Array, Context, Array]:
        index, ended, context, new = carry
        logits, state = step(model, context)
        token = sampler.pick(logits, first + index)
        context = Context(token, token == bos, state)
        new = jax.lax.dynamic_update_index_in_dim(new, token, index, axis=1)
        return index + 1, functools.reduce(jnp.logical_or, (token == end for end in ends), ended), context, new

    new = jnp.full((len(ended), MAX_BLOCK), NO_TOKEN, jnp.int32)
    _, ended, context, new = jax.lax.while_loop(is_unfinished, advance, (jnp.int32(0), ended, context, new))
    return context, ended, new
