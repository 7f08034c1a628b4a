"""The process that writes to a mirror. It answers each line of JSON on stdin with one, and ends with the run."""

import fcntl
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Collection
from pathlib import Path

import fsspec

from hydra_jax.base import checksums, remote
from hydra_jax.base.atomic import locking
from hydra_jax.base.errors import HydraError, OutageError
from hydra_jax.storage import mirror_folder
from hydra_jax.storage.mirror_folder import OWNER, MirrorFolder, Owner, Sizes, TakenError, finished, path_in


class Copier:
    """Brings a mirror up to the run's folder. Whatever fails, another call goes on from there."""

    def __init__(self, mirror: MirrorFolder, folder: Path, owner: Owner, *, has_claimed: bool) -> None:
        self._mirror, self._folder, self._owner, self._has_claimed = mirror, folder, owner, has_claimed
        self._stamps: dict[str, tuple[int, int]] = {}  # The size and the time of each run file, when it was sent.
        self._sent: set[str] = set()  # The files that have arrived, of checkpoints that are not whole yet.
        self._settled: set[int] = set()  # Steps that this process has copied, compared or given up.
        self.warnings: list[str] = []
        self.whole: list[int] = []
        """The steps that the mirror had at the end of the last call."""

    def advance(self, steps: Collection[int], keep: int) -> bool:
        """Copies the run's files and the newest of `steps` that the mirror lacks, and prunes. True if more is left."""
        self._check_owner()
        copies = self._mirror.copies()
        self.whole = finished(copies)
        if (there := max(self.whole, default=0)) > max(steps, default=0):
            self.warnings.append(f"It has step {there:,}, ahead of this machine, and is left as it is for now.")
            return False
        self._send_run_files()  # First, so that no checkpoint is there without the metrics that lead up to it.
        missing = [step for step in sorted(steps) if not self._has(step, copies)]
        if missing:
            self._send_checkpoint(step := missing.pop(), copies.get(step, {}))
            copies = self._mirror.copies()
        self.whole = finished(self._prune(copies, steps, keep))
        return bool(missing)

    def _check_owner(self) -> None:
        found, url = self._mirror.owner(), self._mirror.url
        if found is None and self._has_claimed:  # A disk that is not mounted looks like this.
            raise OutageError(f"{url}/{OWNER} is gone. If the mirror was deleted, start the run again to make it anew.")
        found = found or self._mirror.claim_if_free(self._owner)
        if found.run != self._owner.run:
            raise mirror_folder.another_run(url, self._folder)
        if found.start > self._owner.start:
            raise TakenError(f"The run has been started elsewhere since, and that start now writes to {url}.")
        if found != self._owner:
            self._mirror.claim(self._owner)
        self._has_claimed = True

    def _send_run_files(self) -> None:
        found = mirror_folder.run_files(self._folder)
        stamps = {name: (status.st_size, status.st_mtime_ns) for name, status in found.items()}
        changed = [name for name in stamps if self._stamps.get(name) != stamps[name]]
        contents = {name: (self._folder / name).read_bytes() for name in changed}  # The run goes on appending.
        self._mirror.remote.put(contents, lambda name: self._stamps.update({name: stamps[name]}))

    def _has(self, step: int, copies: dict[int, Sizes]) -> bool:
        """Whether the step needs no copying."""
        if step not in self._settled and step in finished(copies):
            listed = checksums.parse(self._mirror.read(step, checksums.FILE))
            if listed and listed == checksums.read(self._local(step)):
                may_stay = _fits(copies[step], self._local(step), listed)
            else:  # Another start saved this step too. Replacing the only copy would leave none for a while.
                may_stay = finished(copies) == [step] and bool(listed) and listed.keys() <= copies[step].keys()
            if may_stay:
                self._settled.add(step)
        return step in self._settled

    def _send_checkpoint(self, step: int, there: Sizes) -> None:
        with locking(local := self._local(step), fcntl.LOCK_SH):  # The run puts off deleting it.
            # Checkpoints of format 1 have no checksums.
            is_listed = (local / checksums.FILE).exists() or (local / "tally.json").exists()
            damage = checksums.damage(local) if is_listed else None
            if damage or not (listed := checksums.read(local) or checksums.of_folder(local)):
                if local.exists():
                    self.warnings.append(f"{local} is not copied, since it is damaged ({damage}).")
                self._settled.add(step)
                return
            self._check_owner()  # Checking a large checkpoint takes minutes.
            self._mirror.remove(step, there.keys() - listed.keys())
            files = {path_in(step, name): local / name for name in listed}
            self._sent &= {path_in(step, name) for name in there}
            self._mirror.remote.put({name: files[name] for name in files.keys() - self._sent}, self._sent.add)
            self._sent.clear()
            if not _fits(self._mirror.remote.sizes(path_in(step).rstrip("/")), local, listed):
                raise OutageError(f"A file of step {step:,} did not arrive whole in {self._mirror.url}.")
        self._check_owner()
        self._mirror.remote.put({path_in(step, checksums.FILE): checksums.to_json(listed)})
        self._settled.add(step)

    def _prune(self, copies: dict[int, Sizes], steps: Collection[int], keep: int) -> dict[int, Sizes]:
        """Deletes the copies older than a whole one, but for the `keep` newest and `steps`. Returns what is left."""
        whole, left = finished(copies), dict(copies)
        for step in sorted(copies.keys() - {*whole[-keep:], *steps}):
            if step < max(whole, default=0):
                self._check_owner()
                self._mirror.remove(step, left.pop(step))
        return left

    def _local(self, step: int) -> Path:
        return self._folder / path_in(step)


def _fits(sizes: Sizes, local: Path, names: Collection[str]) -> bool:
    return all((local / name).is_file() and sizes.get(name) == (local / name).stat().st_size for name in names)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to every process, and the run saves then.
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
        os._exit(0)  # The run is over, or was killed, and its next start must not find another writer.

    threading.Thread(target=listen, daemon=True).start()
    job = json.loads(lines.get())
    fsspec.config.conf.update(job["fsspec"])
    mirror = MirrorFolder(remote.connect(job["url"]))
    copier = Copier(mirror, Path(job["folder"]), Owner(*job["owner"]), has_claimed=job["has_claimed"])
    while request := json.loads(lines.get()):
        reply: dict[str, object]
        try:
            reply = {"more": copier.advance(**request), "whole": copier.whole}
        except (HydraError, OSError) as error:
            reply = {"error": f"{str(error).rstrip('.')}.", "is_final": isinstance(error, TakenError)}
        print(json.dumps(reply | {"warnings": copier.warnings}))
        copier.warnings.clear()
