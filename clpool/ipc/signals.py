"""Whether the host's signal handlers can run in the middle of a call. Python runs them on the main thread alone."""

import signal
import threading

# The public `getsignal` wraps this one, and its conversion to an enum makes it ten times as slow.
from _signal import getsignal  # type: ignore[import-not-found]

_SIGINT = int(signal.SIGINT)
# On Windows, `Signals` also has CTRL_C_EVENT, which `getsignal` refuses.
_OTHERS = [int(number) for number in signal.valid_signals().intersection(signal.Signals) if number != _SIGINT]


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def may_interrupt() -> bool:
    """Python's own handler of Ctrl-C does not count, since it only raises KeyboardInterrupt."""
    if not on_main_thread():
        return False
    on_ctrl_c = getsignal(_SIGINT)
    if on_ctrl_c is not signal.default_int_handler and callable(on_ctrl_c):
        return True
    return any(map(callable, map(getsignal, _OTHERS)))
