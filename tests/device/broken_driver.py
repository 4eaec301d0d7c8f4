"""The real enumeration, with a driver that aborts in the function that $BREAK_AT names."""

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
