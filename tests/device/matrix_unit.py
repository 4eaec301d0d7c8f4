"""Intel's CPU runtime as a GPU with an emulated matrix unit, whose compiler or instruction may be faulty.

The test names the fault in $CLPOOL_TEST_FAULT, and each contest adds a line to the file `contests` in the cache folder.
"""

import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

from clpool.compiler.targets.matrix.capabilities import DPAS8
from clpool.device import contest, report
from clpool.device.backend import open_backend
from tests.kernels.emulation import emulated

CAPS = dict(emulated(DPAS8).caps)


def _install():
    from clpool.device import contest_worker, programs, runtime

    fault, probe, build = os.environ["CLPOOL_TEST_FAULT"], runtime.probe, programs.Programs.build

    def faulty_build(self, source):
        in_network = "FRAGMENT_M" in source and "#define DEPTH 32" not in source  # the probe has 32 channels
        if fault == "crash" and "FRAGMENT_M" in source:
            os.abort()
        if fault == "hang" and in_network:
            threading.Event().wait()
        if (fault == "wrong probe" and "FRAGMENT_M" in source) or (fault == "wrong network" and in_network):
            self.adopt(source, binary := build(self, source.replace("from_a * from_b", "from_a")))
            return binary
        return build(self, source)

    programs.Programs.build, programs.Programs.restore = faulty_build, _built_here(programs.Programs.restore)
    runtime.probe = lambda *arguments: replace(probe(*arguments), **CAPS)
    runtime.Builders._start = lambda self, processes: None
    contest.ENTRY = f"{__name__}:contest_main"
    if fault == "hang":
        contest._BUILD_SECONDS = 1
    if fault == "device lost":
        contest_worker._race = lambda *_: os.kill(os.getppid(), signal.SIGKILL) or threading.Event().wait()
    if fault != "slower":  # as an emulation is
        contest_worker.is_faster = lambda *_: True


def _built_here(restore):
    return lambda self, source: source in self._built if "FRAGMENT_M" in source else restore(self, source)


def opener(device):
    _install()
    return open_backend(device)


def contest_main(channel):
    _install()
    with Path(os.environ["CLPOOL_CACHE"], "contests").open("a") as file:
        file.write("held\n")
    from clpool.device import contest_worker  # pyopencl is imported only in child processes

    contest_worker.main(channel)


def report_main(channel):
    _install()
    report.main(channel)
