"""`--mirror`: restores a run's folder from its copy elsewhere, and keeps that copy up to date in the background."""

import contextlib
import json
import logging
import re
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import fsspec

from hydra_jax.base import atomic, remote, urls
from hydra_jax.base.errors import HydraError, OutageError
from hydra_jax.base.paths import expand
from hydra_jax.config import Config
from hydra_jax.runtime import interrupts, workers
from hydra_jax.storage import checkpoint_folder, mirror_folder, restoring
from hydra_jax.storage.mirror_folder import OWNER, MirrorFolder, Owner

log = logging.getLogger(__name__)

PATIENCE_AFTER_SIGNAL = 10.0
"""For how long a run that was told to stop tries again in an outage."""
WARNING_SECONDS = 600.0


def connect(spec: str, folder: Path) -> MirrorFolder:
    """What `--mirror` names, for the run in `folder`."""
    if re.match(r"(s3|gs|hf|file):(?!//)", spec) or not spec or (urls.scheme(spec) and "?" in spec):
        raise HydraError(f"--mirror takes a folder, {urls.FORMS}.")
    url = spec if urls.scheme(spec) else expand(spec).absolute().as_uri()
    if urls.scheme(url) == "file":
        there, here = urls.local_path(url).resolve(), folder.resolve()
        if there.is_relative_to(here) or here.is_relative_to(there):
            raise HydraError(f"--mirror {url} and the run's folder {folder} overlap. Put the mirror on another disk.")
    return MirrorFolder(remote.connect(url))


class Mirror:
    """Call `restore`, open the run, and then enter. Leaving waits until the mirror has caught up.

    Only the host that holds the folder has one. Once it is entered, no failure does more than warn.
    """

    def __init__(self, there: MirrorFolder, folder: Path, config: Config, note: Callable[[str], None]) -> None:
        self._there, self._folder, self._note = there, folder, note
        self._keep, self._patience = config.keep_checkpoints, config.outage_seconds
        self._owner = _local_owner(folder) or _new_owner()
        self._is_reached = self._is_closed = False
        self._worker: subprocess.Popen[str] | None = None
        self._thread = threading.Thread(target=self._copy_when_due, name="mirror", daemon=True)
        self._changed = threading.Condition()
        self._asked = self._served = 0  # All that can be copied has been when they are equal.
        self._whole: list[int] = []  # The mirror's steps.
        self._failures: list[float] = []  # When the first and the latest try failed, since the last that did not.
        self._said: dict[str, float] = {}

    def restore(self, check: restoring.Check) -> None:
        """Fetches what the mirror has beyond the folder."""
        self._note(f"mirror: {self._there.url}")
        newest = max(checkpoint_folder.steps_in(self._folder), default=0)
        has_steps = newest > 0
        try:  # With no steps here it must wait, since beginning anew would take again all that the mirror has.
            found = self._there.owner() if has_steps else remote.patiently(self._there.owner, self._patience)
        except OutageError as error:
            if not has_steps:
                raise
            self._failed(str(error))
            return
        self._is_reached = True
        if found is None:
            self._owner = self._owner if has_steps else _new_owner()
            return
        is_ours = found.run == self._owner.run
        if has_steps and not is_ours:
            raise mirror_folder.another_run(self._there.url, self._folder)
        self._owner = Owner(found.run, max(found.start, self._owner.start))
        # Like a folder, a mirror of its own that has no checkpoint yet may be begun again with other settings.
        # So the id alone does not show that what is about to replace the folder's files is the same run.
        if not is_ours or max(remote.patiently(self._there.steps, self._patience), default=0) > newest:
            restoring.check_run(self._there, check, self._patience)
        remote.patiently(partial(restoring.restore, self._there, self._folder, self._owner, self._note), self._patience)

    def __enter__(self) -> Self:
        """Takes the mirror over, so that one that may not be written to is refused before the first step."""
        self._count_start(self._owner.start + self._is_reached)
        try:
            if self._is_reached:
                self._take_over()
        except OutageError as error:
            self._is_reached = False
            self._failed(str(error))
        self.copy_soon()
        self._thread.start()
        return self

    def _take_over(self) -> None:
        """Looks again, since opening the run may have taken minutes, in which another start could claim the place."""
        if (found := self._there.owner()) is None:
            found = self._there.claim_if_free(self._owner)
            if found == self._owner:
                return
        if found.run != self._owner.run:
            raise mirror_folder.another_run(self._there.url, self._folder)
        if found.start >= self._owner.start:
            self._count_start(found.start + 1)
        self._there.claim(self._owner)

    def _count_start(self, start: int) -> None:
        self._owner = self._owner._replace(start=start)
        atomic.write(self._folder / OWNER, self._owner.to_json())

    def copy_soon(self) -> None:
        """Returns at once. Any thread may call it."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        def hurry(*_: object) -> None:
            self._patience = min(self._patience, PATIENCE_AFTER_SIGNAL)

        if kind is not None and not issubclass(kind, Exception):
            hurry()
        try:
            self.copy_soon()
            with interrupts.handling(signal.SIGTERM, hurry):  # This copy may be all that outlives the machine.
                self._catch_up()
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
                if self._worker is not None:
                    self._worker.kill()
            self._thread.join(5)
        if kind in (None, SystemExit):  # No save is under way, and a copy may have outlasted the last one's pruning.
            checkpoint_folder.prune(self._folder, self._keep)

    def _catch_up(self) -> None:
        """Waits as long as the copying goes well, and through an outage for as long as the run's patience."""
        began, is_announced = time.monotonic(), False
        with self._changed:
            while not self._changed.wait_for(lambda: self._served == self._asked or self._is_closed, 0.2):
                # Only a try that fails ends the wait, since one that is under way may be the one that works.
                if self._failures and self._failures[-1] >= max(began, self._failures[0]) + self._patience:
                    break
                if not is_announced and (is_announced := time.monotonic() - began > 2):
                    self._note(f"mirror: waiting for the copy to {self._there.url}. Ctrl-C leaves it unfinished.")
            if self._served == self._asked:
                return self._report()
        fix = "" if self._is_closed else " The same command, on this machine, copies the rest."
        log.warning("The mirror %s is behind: keep %s.%s", self._there.url, self._folder, fix)

    def _report(self) -> None:
        """The copier leaves out a damaged checkpoint, and leaves alone a mirror that is ahead."""
        url, steps = self._there.url, self._steps()
        if lacking := [step for step in steps if step not in self._whole]:
            log.warning("The mirror %s has %s, and lacks %s.", url, _listed(self._whole), _listed(lacking))
        elif max(self._whole, default=0) > max(steps, default=0):
            log.warning("The mirror %s has %s, and is ahead of %s.", url, _listed(self._whole), self._folder)
        else:
            self._note(f"mirror: {url} is up to date")

    def _steps(self) -> list[int]:
        """Those that the mirror should have."""
        return checkpoint_folder.worth_keeping(checkpoint_folder.statuses_in(self._folder), self._keep)

    def _copy_when_due(self) -> None:
        wait = remote.FIRST_WAIT
        while asked := self._next_request():
            reply = self._ask_worker()
            with self._changed:
                if self._is_closed:
                    break
                for warning in reply.get("warnings", ()):
                    self._warn(f"Mirror {self._there.url}: {warning}")
                if reply.get("is_final"):
                    self._is_closed = True
                    log.warning("Mirroring has stopped, and training goes on. %s", reply["error"])
                elif "error" in reply:
                    self._failed(reply["error"])
                    if self._asked == asked:
                        self._changed.wait(wait)
                    wait = min(2 * wait, remote.LONGEST_WAIT)
                else:
                    if self._failures:
                        self._note(f"mirror: {self._there.url} is in reach again")
                        self._said.clear()
                    self._failures, self._is_reached, wait = [], True, remote.FIRST_WAIT
                    self._whole = reply["whole"]
                    self._served = self._served if reply["more"] else asked
                self._changed.notify_all()
        self._end_worker()

    def _next_request(self) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: self._served < self._asked or self._is_closed)
            return None if self._is_closed else self._asked

    def _ask_worker(self) -> dict[str, Any]:
        """Has it copy one checkpoint. A worker that has died is replaced at the next call."""
        try:
            lines: list[dict[str, object]] = [{"steps": self._steps(), "keep": self._keep}]
            if self._worker is None:
                # After a Ctrl-C there is still the last checkpoint to copy.
                self._worker = workers.start("hydra_jax.storage.mirror_worker", hears_ctrl_c=False)
                job = {"url": self._there.url, "folder": str(self._folder.absolute()), "owner": self._owner}
                lines.insert(0, {**job, "has_claimed": self._is_reached, "fsspec": fsspec.config.conf})
            print(*(json.dumps(line, default=str) for line in lines), sep="\n", file=self._worker.stdin, flush=True)
            assert self._worker.stdout is not None
            return dict(json.loads(self._worker.stdout.readline()))
        except (OSError, ValueError) as error:
            self._end_worker()
            cause = "it ended" if isinstance(error, ValueError | BrokenPipeError) else error
            return {"error": f"The process that copies to {self._there.url} has failed ({cause})."}

    def _end_worker(self) -> None:
        with self._changed:
            worker, self._worker = self._worker, None
        if worker is not None:
            with contextlib.suppress(BrokenPipeError), worker:
                worker.kill()

    def _failed(self, cause: str) -> None:
        self._failures = [*self._failures[:1], time.monotonic()]
        self._warn(f"{cause} The run goes on, and the mirror catches up when it can.", "outage")

    def _warn(self, message: str, topic: str | None = None) -> None:
        now = time.monotonic()
        if now - self._said.get(topic or message, -WARNING_SECONDS) >= WARNING_SECONDS:
            self._said[topic or message] = now
            log.warning("%s", message)


def disown(folder: Path) -> None:
    """For a run that begins with no mirror. One that was begun in this folder earlier may have had one."""
    (folder / OWNER).unlink(missing_ok=True)


def _listed(steps: list[int]) -> str:
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}" if steps else "no checkpoint"


def _new_owner() -> Owner:
    return Owner(secrets.token_hex(16), 0)


def _local_owner(folder: Path) -> Owner | None:
    path = folder / OWNER
    return Owner.from_json(path.read_bytes(), path) if path.exists() else None
