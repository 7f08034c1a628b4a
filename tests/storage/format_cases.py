"""What the tests of imports and exports share."""

import json
from pathlib import Path

import jax
import numpy as np

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPORTS = FIXTURES / "export_format_1"
RUN = FIXTURES / "run_format_2" / "run"
OFFICIAL = FIXTURES / "mamba3_siso_options"


def assert_same_weights(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, jax.device_get(wanted))


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
