"""The benchmarks' list of kernels."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.timing import print_kernels


def test_the_kernels_of_a_launch_are_listed(capsys):
    matrix, square = jnp.ones((64, 64)), jax.jit(lambda x: x @ x)
    square(matrix)
    print_kernels(lambda: square(matrix), 1, label="square")
    heading, costliest, total = capsys.readouterr().err.splitlines()
    assert heading.endswith("kernel (square)")
    assert (costliest.split()[1], total.split()[2]) == ("1", "all")


def test_an_empty_trace_is_not_shown_as_no_time():
    with pytest.raises(SystemExit, match="saw no kernels"):
        print_kernels(lambda: None, 1)
