"""Page-locking arenas: while their callers write to them, and within a limit."""

import contextlib
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clpool.device import arenas as module
from clpool.device.backend import NumpyRuntime
from clpool.device.messages import Detach
from clpool.ipc.arena import Arena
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


def test_an_arena_that_found_no_room_is_locked_once_another_has_gone(monkeypatch):
    monkeypatch.setattr(module, "_MOST_PINNED_BYTES", size := 1 << 16)
    arenas = module.Arenas(NumpyRuntime(), MemoryError)

    def is_pinned_after_a_batch(arena):
        arenas.are_pinned({arena})
        while not arenas._changes.empty():
            arenas._change(arenas._changes.get())
        return arenas.are_pinned({arena})

    first, second = (Arena.create(number, size, "test") for number in (1, 2))
    with contextlib.closing(first), contextlib.closing(second):
        arenas.mapped = {1: first, 2: second}
        assert is_pinned_after_a_batch(first)
        assert not is_pinned_after_a_batch(second)
        arenas._obey([Detach(1)], [])
        assert any(is_pinned_after_a_batch(second) for _ in range(2))
        assert list(arenas.pinned) == [second]
