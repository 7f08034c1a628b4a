import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import data_throughput


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's threads")
def test_a_thread_that_has_just_ended_does_not_stop_the_others_from_being_moved(monkeypatch):
    moved = {}

    def move(thread, cores):
        if thread == os.getpid():
            raise ProcessLookupError
        moved[thread] = cores

    monkeypatch.setattr(os, "sched_setaffinity", move)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(threading.get_native_id).result()
        data_throughput.use_cores([3])
    assert moved[other] == [3]
