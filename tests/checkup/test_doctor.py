"""The doctor, on healthy parts and on parts that are broken on purpose."""

import contextlib
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from micro_run import micro_config
from s3_server import s3 as s3

import hydra_jax
from hydra_jax.base import remote
from hydra_jax.checkup import examine, kernels, machine, mesh
from hydra_jax.checkup.cases import CASES, Case
from hydra_jax.checkup.report import attempt
from hydra_jax.cli import main
from hydra_jax.runtime.sharding import ONE_DEVICE
from pallas_kernels import backends

ON_TWO_DEVICES = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_platforms", "cpu")
from hydra_jax.checkup.mesh import Placement, bandwidth
for total in (Placement.total, lambda _, part: 2 * part):
    Placement.total = total
    print(*bandwidth(Placement.on(jax.devices(), (1, 2)))[:2])
"""


def findings(case):
    with ThreadPoolExecutor(2) as threads:
        started = kernels.start(case, threads, xla_only=False)
        return {backend: attempt("an op", finish, "a fix") for backend, finish in started.items()}


@pytest.fixture(scope="module")
def micro():
    return micro_config("sample", "run", no_htm=True)


@pytest.fixture
def quick(monkeypatch):
    """Leaves out what compiles for long."""
    monkeypatch.setattr(examine, "CASES", {"inhibition": CASES["inhibition"]})
    monkeypatch.setattr(mesh, "repeats", lambda config, placement: mesh.Finding("skipped", config.preset))


@pytest.mark.parametrize("op", [op for op in CASES if op != "MIMO scan"])  # It is the scan's, and slow.
def test_each_case_passes(op):
    assert {check.status for check in findings(CASES[op]()).values()} == {"ok"}


def test_each_kernel_that_can_run_is_judged_and_a_fault_fails_only_its_own_check():
    def op(x, backend, *, faults):
        backends.choose("it", backend, dict.fromkeys((*faults, "xla")))
        return x, faults.get(backend, lambda x: x)(x)

    def statuses(tolerance=0.02, **faults):
        case = Case(functools.partial(op, faults=faults), lambda x: (x, x), (np.arange(9.0, dtype="f4"),), tolerance)
        return {backend: check.status for backend, check in findings(case).items()}

    assert statuses() == {"xla": "ok"}
    assert statuses(pallas=lambda x: x * 1.01, triton=lambda x: x * 1.03) == {"pallas": "ok", "triton": "failed"}
    assert statuses(pallas=lambda x: x.missing, triton=lambda x: x) == {"pallas": "failed", "triton": "ok"}
    assert statuses(triton=lambda x: x / x * x) == statuses(0, triton=lambda x: x + 1e-3) == {"triton": "failed"}


def test_steps_repeat_and_one_changed_bit_shows(micro, monkeypatch):
    step, calls = mesh.lower_step(micro, ONE_DEVICE)(), itertools.count(1)

    def flawed(*inputs):
        state, metrics = step(*inputs)
        if next(calls) == 4 * mesh.STEPS:  # The last step of the second check, which no loss can show.
            (first, *others), tree = jax.tree.flatten(state)
            state = tree.unflatten([jax.numpy.nextafter(first, np.inf), *others])
        return state, metrics

    first_state = jax.device_get(mesh.initial_state(micro))
    monkeypatch.setattr(mesh, "initial_state", lambda *_: jax.tree.map(jax.numpy.array, first_state))
    monkeypatch.setattr(mesh, "lower_step", lambda *_: lambda: flawed)
    assert [mesh.repeats(micro, ONE_DEVICE).status for _ in range(2)] == ["ok", "failed"]


def test_a_collective_is_timed_and_a_wrong_sum_fails():
    result = subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], capture_output=True, text=True, check=True)
    right, wrong = result.stdout.splitlines()
    assert re.fullmatch(r"ok [\d,.]+ GB/s of bus bandwidth, summing 4 MiB over 2 devices", right)
    assert wrong == "failed a sum over 2 devices came out wrong"


def test_a_healthy_cpu_passes_and_keeps_secrets_and_files_to_itself(quick, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_TOKEN": "secret", "JAX_OTHER": "s3://me:secret@bucket", "NCCL_DEBUG": "WARN"}.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", "--mesh", "1xcpu", "--json"]) == 0
    text = capsys.readouterr().out
    checks = {check["name"]: check for check in json.loads(text)["checks"]}
    assert {checks[name]["status"] for name in ("devices", "disk", "data", "inhibition, xla")} == {"ok"}
    assert f"jax {jax.__version__}" in checks["packages"]["detail"]
    assert "NCCL_DEBUG=WARN" in text and "secret" not in text
    assert not list(tmp_path.iterdir())


def test_each_failure_has_its_fix_and_the_other_checks_go_on(quick, hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    monkeypatch.setattr(machine, "OUTAGE_SECONDS", 0.02)
    hub.fault = lambda request: 503
    flags = ["--preset", "tiny", "--data", "nemotron", "--mesh", "8xB999", "--out", str(tmp_path / "run")]
    assert main(["doctor", *flags]) == 1
    out, err = capsys.readouterr()
    assert "These checks failed: devices, disk, data." in err
    assert all(f"fix: {examine.FIXES[name]}" in out for name in ("devices", "disk", "data"))
    assert "HTTP 503" in out and "3 failed" in out


def test_a_mirror_must_exist_and_take_a_file_and_is_left_as_it_was(quick, s3, tmp_path, monkeypatch):
    def check(url):
        checks = examine._checks(hydra_jax.preset("tiny", mirror=url), "0", stack)
        return next(f"{found.status} {found.detail}" for found in checks if found.name == "mirror")

    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        assert check(s3.url) == f"ok {s3.url} is empty, and can be written to"
        assert not remote.connect(s3.url).entries()
        assert re.match("failed .*A bucket must exist", check("s3://no-such-bucket/run"))
        s3.fault = lambda method, _: 403 if method == "PUT" else None
        assert check(s3.url).startswith("failed Cannot write to")


@pytest.mark.parametrize(("driver", "extra"), [("570.172.08", "cuda12"), ("580.65.06", "cuda")])
def test_a_gpu_that_jax_does_not_use_gets_the_extra_for_its_driver(tmp_path, monkeypatch, driver, extra):
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\nfor _ in 1 2; do echo 'NVIDIA H200, {driver}, 9.0, 143771 MiB'; done"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    status, detail, fix = machine.driver(wants_cpu=False)
    assert (status, f'".[{extra}]"' in fix) == ("failed", True)
    assert detail.startswith(f"2 x NVIDIA H200 of 143771 MiB, driver {driver}")
    assert machine.driver(wants_cpu=True).status == "ok"


@pytest.mark.gpu
def test_a_gpu_passes():
    report = hydra_jax.doctor()
    assert report.ok, report
