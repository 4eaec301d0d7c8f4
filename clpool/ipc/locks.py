"""File locks that the system lifts when their holder ends, however it ends."""

import sys


def try_lock(descriptor: int) -> bool:
    """Lock the file until it is closed. False if another holds it, or its file system has no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
