"""The `doctor` command."""

import dataclasses

import hydra_jax
from hydra_jax.base.errors import HydraError
from hydra_jax.cli import train_flags
from hydra_jax.cli.parsing import PROGRAM
from hydra_jax.cli.printing import print_fields
from hydra_jax.cli.train import config_from

HELP = f"""usage: {PROGRAM} doctor [the flags of train] [--json]

Checks in a minute or two that this machine can train: the driver and the
versions, disk space, the data, each kernel against its reference, a
collective's bandwidth, and that steps repeat bit for bit. It says how to mend
each failure, and exits with status 1 if there is one.

Give it the flags of the run that you mean to start, such as --mesh 8xH200,
--preset, --data and --out. It changes no run."""


def run(arguments: list[str]) -> None:
    options, flags = train_flags.parse(arguments)
    if options.help or options.help_all:
        print(HELP)
        raise SystemExit(0)
    # Each line comes as soon as it is known, so that a hang or a crash leaves the report up to there.
    show = None if options.json else lambda check: print(check, flush=True)
    report = hydra_jax.doctor(config_from(options.config, flags), on_check=show)
    if options.json:
        print_fields({"ok": report.ok, **dataclasses.asdict(report)}, as_json=True)
    else:
        print(f"\n{report.verdict}")
    if not report.ok:
        failed = ", ".join(check.name for check in report.checks if check.status == "failed")
        raise HydraError(f"These checks failed: {failed}. The report says how to mend each.")
