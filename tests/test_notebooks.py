"""The notebooks, run in a real kernel on the micro model. They share one kernel, to import and compile only once."""

import ast
import contextlib
import copy
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from micro_run import exact_metrics, read_metrics

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
jupyter_client = pytest.importorskip("jupyter_client")
ipython_syntax = pytest.importorskip("IPython.core.inputtransformer2")
refresh = pytest.importorskip("notebooks.refresh")

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
TRAIN, EVALUATE, MEMORY, FLAX, TEACH = NOTEBOOKS
RUN = "runs/notebook"
# This process has imported HYDRA, so its whole environment could hide what an import does to one.
INHERITED = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "PYTHON", "CUDA_", "XDG_", "XLA_PYTHON_CLIENT_")
IMPORTING = """
import os, jax

def settings():
    return dict(os.environ) | jax.config.values | {"started": jax._src.xla_bridge.backends_are_initialized()}

def changed_by(statement):
    before = settings()
    exec(statement)
    after = settings()
    return [name for name in [*before, *os.environ] if before.get(name) != after.get(name)]

changed = changed_by("import hydra_jax")
import jax.experimental.mosaic.gpu  # JAX's own module sets MOSAIC_GPU_CUDA_ROOT.
changed += changed_by("import hydra_jax.cli, hydra_jax.storage.conversion, hydra_jax.training.trainer")
"""
WAITING_AT_STEP_8 = """
import time
draw = loss_plot

def loss_plot():
    if series("loss")[0][-1] == 8:
        Path("waiting").touch()
        while not Path("interrupted").exists():
            time.sleep(0.01)
    return draw()
"""
IN_THE_NAME = """
name = text[text.index("Zorvath") : text.index(" to lead")]
offsets = np.arange(1, len(tokenizer.encode(name)))
new, again = (len(tokenizer.encode(text[:start])) + offsets for start in (text.index(name), text.rindex(name)))
"""


def read(path):
    return nbformat.read(path, as_version=4)


def tagged(notebook, tag):
    (index,) = (index for index, cell in enumerate(notebook.cells) if tag in cell.metadata.get("tags", []))
    return index


def plots(cells):
    return sum("image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", []))


def shown(cells):
    return json.dumps([cell.get("outputs") for cell in cells])


class Kernel:
    def __init__(self, client):
        self.client = client
        self.run_code(IMPORTING)  # Only a new kernel can tell.
        self.started_by_import, self.changed_by_import = self.value("settings()['started'], changed")

    def run(self, cells):
        self.client.nb.cells = cells
        self.client.reset_execution_trackers()
        for index, cell in enumerate(cells):
            self.client.execute_cell(cell, index)
        return cells

    def run_code(self, source):
        return self.run([nbformat.v4.new_code_cell(source)])[0]

    def value(self, expression):
        return ast.literal_eval(self.run_code(expression).outputs[-1].data["text/plain"])

    @contextlib.contextmanager
    def interrupting(self, folder):
        """Interrupts the kernel as Jupyter's stop button does, once a cell has said that it is waiting."""

        def watch():
            while not ended.wait(0.01):
                if (folder / "waiting").exists():
                    self.client.km.interrupt_kernel()
                    (folder / "interrupted").touch()
                    return

        ended = threading.Event()
        threading.Thread(target=watch).start()
        try:
            yield
        finally:
            ended.set()

    def open(self, path, folder, parameters):
        """The notebook's cells, for a fresh namespace in `folder`, with its parameters overridden as papermill does."""
        # Frozen, the objects of JAX's caches no longer slow each garbage collection.
        self.run_code(f"import gc, os\ngc.freeze()\nos.chdir({str(folder)!r})\n%reset -f")
        notebook = read(path)
        notebook.cells[tagged(notebook, "parameters")].source += f"\n{parameters}"
        return notebook


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    environment = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
    environment |= {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1", "IPYTHONDIR": str(tmp_path_factory.mktemp("ipython"))}
    # Compiling is nearly all of these tests' time.
    environment |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    paths = [ROOT, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    client = nbclient.NotebookClient(
        nbformat.v4.new_notebook(),
        kernel_name="python3",
        kernel_manager_class=jupyter_client.KernelManager,
        timeout=600,
    )
    with client.setup_kernel(env=environment):
        yield Kernel(client)


@pytest.fixture(scope="module")
def micro(micro_corpus):
    return f"""
from micro_run import micro_config
config = micro_config({str(micro_corpus)!r}, config.out, log_every=8)
words = ["carries", "each", "naïve", "get"]
batch = 1
"""


@pytest.fixture(scope="module")
def first(kernel, micro, tmp_path_factory):
    """The first notebook from top to bottom, with its training cell interrupted once and then run again."""
    folder = tmp_path_factory.mktemp("first")
    notebook = kernel.open(TRAIN, folder, micro)
    index, run = tagged(notebook, "train"), folder / RUN
    stopped = copy.deepcopy(notebook.cells[index])
    kernel.run([*notebook.cells[:index], nbformat.v4.new_code_cell(WAITING_AT_STEP_8)])
    with kernel.interrupting(folder), pytest.raises(nbclient.exceptions.CellExecutionError, match="KeyboardInterrupt"):
        kernel.run([stopped])
    saved = {path.name for path in (run / "checkpoints").iterdir()}
    return SimpleNamespace(
        folder=folder, run=run, stopped=stopped, saved=saved, rest=kernel.run(notebook.cells[index:])
    )


def test_importing_leaves_devices_flags_and_the_environment_alone(kernel):
    assert (kernel.started_by_import, kernel.changed_by_import) == (False, [])


def test_the_first_plots_live_saves_when_interrupted_resumes_and_generates(first):
    assert plots([first.stopped]) == plots(first.rest) == 1
    assert first.saved == {"5", "9"}  # Step 8 is logged once step 9 has been launched.
    assert "resuming after step 9" in shown(first.rest)
    assert read_metrics(first.run)[-1]["step"] == 24
    assert "[The state of the Union]" in shown(first.rest)


@pytest.mark.skipif(importlib.util.find_spec("ipywidgets") is not None, reason="ipywidgets draws a bar")
def test_without_widgets_progress_is_plain_lines(first):
    assert "step 24/24" in shown(first.rest)
    assert "\\u001b" not in shown(first.rest)


@pytest.mark.slow
def test_the_second_reuses_the_run_and_exports_it(kernel, micro, first):
    before = (first.run / "metrics.jsonl").stat().st_mtime_ns
    cells = kernel.run(kernel.open(EVALUATE, first.folder, micro).cells)
    assert (first.run / "metrics.jsonl").stat().st_mtime_ns == before
    assert kernel.value("steps[-1], np.array_equal(weights['head'], model.module.head[...])") == (24, True)
    (comparison,) = (cell for cell in cells if "array_equal" in cell.source)
    assert comparison.outputs[-1].data["text/plain"] == "True"


@pytest.mark.slow
def test_the_third_trains_again_in_the_same_kernel_and_shows_the_memory_at_work(kernel, micro, first, tmp_path):
    cells = kernel.run(kernel.open(MEMORY, tmp_path, micro).cells)
    assert exact_metrics(tmp_path / RUN) == exact_metrics(first.run)  # So the interrupt changed nothing either.
    assert plots(cells) == 3
    kernel.run_code(IN_THE_NAME)
    # The micro memory is too small to keep all of the name.
    assert kernel.value("float(np.mean(trace.recalled[again] == trace.tokens[again]))") > 0.5
    assert kernel.value("float(trace.anomaly[again - 1].mean() / trace.anomaly[new - 1].mean())") < 0.75
    assert kernel.value("float(saved[again].mean())") > 0.5


@pytest.mark.slow
def test_the_fourth_trains_its_own_model_and_compares_the_backends(kernel, tmp_path):
    small = "width, layers, steps = 16, 1, 30\nchecked_shape = timed_shape = (1, 64)"
    cells = kernel.run(kernel.open(FLAX, tmp_path, small).cells)
    assert plots(cells) == 1
    assert kernel.value("np.array_equal(y[:, half:], erased[:, half:]), bool(bits[-1] < bits[0] - 2)") == (True, True)
    assert kernel.value("float(np.abs(last - whole[:, -1]).max())") < 1e-4
    errors = kernel.value("{name: list(map(float, pair)) for name, pair in errors.items()}")
    assert "xla" in errors
    assert all(0 < in_output < 1e-2 and 0 < in_gradient < 2e-2 for in_output, in_gradient in errors.values())
    for name in {"pallas", "triton"} - set(errors):
        assert f"the {name} backend of the Mamba-3 scan needs" in shown(cells)


@pytest.mark.slow
def test_the_fifth_teaches_a_text_and_completes_its_sentences(kernel, micro, first):
    cells = kernel.run(kernel.open(TEACH, first.folder, f"{micro}max_tokens = 40").cells)
    assert plots(cells) == 1
    right = "[sum(cue + answer in text for cue, answer in zip(cues, each)) for each in (before, after, again)]"
    assert kernel.value(right) == [0, 3, 3]
    assert kernel.value("str(trace.source[-1])") == "taught"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_is_stored_with_a_badge_the_same_install_cell_and_clean_outputs(path):
    notebook, model = read(path), read(TRAIN)
    nbformat.validate(notebook)
    assert "[![Open in Colab](" in notebook.cells[0].source
    assert notebook.cells[tagged(notebook, "install")].source == model.cells[tagged(model, "install")].source
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1)), "run `make notebooks`"
    outputs = [output for cell in code for output in cell.outputs]
    assert outputs and not any(each.output_type == "error" or each.get("name") == "stderr" for each in outputs)
    texts = "".join(each.get("text") or each.data["text/plain"] for each in outputs)
    assert not re.search(r"/(tmp|home|root|usr|Users)/|[\r\x1b]", texts)


def test_an_address_goes_into_the_badge_and_the_install_cell():
    notebook = read(FLAX)
    for repository in ("first/place", "second/place"):
        refresh.point_at(notebook, FLAX.name, repository, "main")
    assert f"/github/second/place/blob/main/notebooks/{FLAX.name})\n" in notebook.cells[0].source
    assert (
        'SOURCE = "git+https://github.com/second/place@main"  #' in notebook.cells[tagged(notebook, "install")].source
    )


@pytest.fixture
def pip_calls(monkeypatch):
    """What the install cell asks of pip."""

    def pip_calls(source="", *, found=None, gpu="nvidia-smi: not found", plugins=(), on_colab=False):
        def magic(name, line):
            calls.append([word for word in shlex.split(line.format_map(names)) if word != "--quiet"])

        calls, names = [], {"get_ipython": lambda: SimpleNamespace(run_line_magic=magic)}
        with monkeypatch.context() as patch:
            patch.setattr("importlib.util.find_spec", lambda name: found)
            patch.setattr("importlib.metadata.distributions", lambda name: [n for n in plugins if str(n) in name])
            patch.setattr(subprocess, "getoutput", lambda command: gpu)
            if on_colab:
                patch.setitem(sys.modules, "google.colab", object())
            exec(re.sub(r'SOURCE = ".*?"', f"SOURCE = {source!r}", code, count=1), names)
        return calls

    notebook = read(TRAIN)
    code = ipython_syntax.TransformerManager().transform_cell(notebook.cells[tagged(notebook, "install")].source)
    return pip_calls


def test_the_install_cell_installs_only_from_a_source_and_only_if_needed(pip_calls, monkeypatch, tmp_path):
    git = "git+ssh://git@127.0.0.1/hydra.git"
    monkeypatch.chdir(ROOT / "notebooks")
    assert pip_calls(found=True) == []
    assert pip_calls() == pip_calls(git) == [["install", f"hydra-jax @ {ROOT.resolve().as_uri()}"]]
    monkeypatch.chdir(tmp_path)
    assert pip_calls(git) == [["install", f"hydra-jax @ {git}"]]
    assert pip_calls("my hydra") == [["install", f"hydra-jax @ {tmp_path.resolve().as_uri()}/my%20hydra"]]
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        pip_calls()


@pytest.mark.parametrize(
    ("machine", "removed", "extra"),
    [
        ({"gpu": "580.82.07, 9.0"}, [], "[cuda]"),
        ({"gpu": "580.82.07, 7.0"}, [], "[cuda12]"),
        ({"gpu": "580.82.07, 7.5", "plugins": [12], "on_colab": True}, [], "[cuda12]"),
        ({"gpu": "580.82.07, 8.0", "plugins": [12, 13]}, [12], "[cuda]"),
        ({"gpu": "550.54.15, 8.0", "plugins": [13]}, [13], "[cuda12]"),
        ({"plugins": [12], "on_colab": True}, [12], ""),
        ({"plugins": [12]}, [], ""),
    ],
)
def test_the_install_cell_leaves_one_cuda_plugin_that_fits_the_driver(pip_calls, machine, removed, extra):
    *removals, (_, requirement) = pip_calls("hydra.whl", **machine)
    assert removals == [["uninstall", "--yes", f"jax-cuda{n}-plugin", f"jax-cuda{n}-pjrt"] for n in removed]
    assert requirement.startswith(f"hydra-jax{extra} @ ")
