"""Page-locking an arena while its callers write to it."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtimes import TARGETS, runtime_for


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_locking_memory_that_is_in_use_undoes_no_write(target):
    runtime = runtime_for(target)
    memory = np.frombuffer(mmap.mmap(-1, 32 << 20), np.uint8)
    words, started, stop = memory.view(np.int64)[::4096], threading.Event(), threading.Event()

    def write():
        count = undone = 0
        while not stop.is_set():
            undone += np.count_nonzero(words != count)
            words[:] = count = count + 1
            started.set()
        return undone

    with ThreadPoolExecutor(1) as executor:
        undone = executor.submit(write)
        try:
            started.wait()
            for _ in range(5):
                runtime.pin(memory, in_use=True).release()
        finally:
            stop.set()
    assert undone.result() == 0
