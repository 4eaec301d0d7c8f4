"""The real enumeration, with a driver that aborts in the function that $BREAK_AT names."""

import dataclasses
import os
import resource

from clpool.device import enumeration


def abort(*_):
    os.write(2, b"driver bug\n")
    os.abort()


def main(channel):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    setattr(enumeration, os.environ["BREAK_AT"], abort)
    enumeration.main(channel)


def beside_a_gpu(channel):
    """Each runtime's second device poses as a GPU, and no CPU passes its test."""
    describe = enumeration._describe
    enumeration._describe = lambda d, at: dataclasses.replace(describe(d, at), type="gpu" if at.place else "cpu")
    enumeration._test_device = lambda device, info, trust_cache: "it was tested" if info.type == "cpu" else None
    enumeration.main(channel)
