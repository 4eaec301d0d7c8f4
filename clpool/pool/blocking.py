"""The pool for threads."""

from typing import Unpack

from clpool.api.blocking import Blocking, Threads
from clpool.pool.opening import Networks, open_session
from clpool.pool.settings import Options, read_settings


class BlockingPool(Blocking):
    """A pool that any thread may call: `with BlockingPool(net) as pool`.

    It takes the arguments of `open_pool`, and has a Pool's methods without `await`. `submit` returns a
    concurrent.futures.Future in place of a Ticket. A pool that is garbage collected closes after its last request.
    """

    def __init__(self, networks: Networks, **options: Unpack[Options]) -> None:
        self._threads = Threads(open_session(networks, read_settings(options)), self)
