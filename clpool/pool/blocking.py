"""The pool for threads."""

from typing import Unpack

from clpool.api.blocking import Blocking, Threads
from clpool.pool.opening import Networks, open_session
from clpool.pool.settings import Options, read_settings


class BlockingPool(Blocking):
    """A pool that any thread may call: `with BlockingPool(net) as pool`.

    It takes the arguments of `open_pool`, and has a Pool's methods without `await`. `submit` returns a
    concurrent.futures.Future in place of a Ticket. A pool that is garbage collected closes after its last request.

    Callbacks are plain functions that take the future, and run one at a time on a thread of their own. If they fall
    more than twice `max_outstanding` positions behind, `submit` waits for them and `submit_nowait` raises PoolFull.

    A signal handler or a log handler may call the pool, with two limits. A finalizer that runs on the pool's own thread
    can only ask for statistics or close the pool. And if a signal interrupts `cancel`, `add_done_callback`, `wait` or
    `as_completed`, their futures end only after the handler returns. In that handler, `close` gives up on them after
    five seconds, and `join` raises RequestError.
    """

    def __init__(self, networks: Networks, **options: Unpack[Options]) -> None:
        self._threads = Threads(open_session(networks, read_settings(options)), self)
