"""The pool for threads."""

from typing import Unpack

from clpool.api.blocking import Blocking, Threads
from clpool.pool.opening import Networks, run_pool
from clpool.pool.settings import Options, read_settings


class BlockingPool(Blocking):
    """`open_pool` for threads: `with BlockingPool(net) as pool`. `submit` gives a concurrent.futures.Future."""

    def __init__(self, networks: Networks, **options: Unpack[Options]) -> None:
        self._threads = Threads(run_pool(networks, read_settings(options)))
