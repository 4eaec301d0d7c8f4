"""The pool for threads."""

from typing import Unpack

from clpool.api.blocking import Blocking
from clpool.pool.opening import Networks, open_pool
from clpool.pool.settings import Options


class BlockingPool(Blocking):
    """`open_pool` for code that does not use trio: `with BlockingPool(net) as pool`. Any thread may call it.

    `submit` gives a concurrent.futures.Future, which asyncio awaits through `asyncio.wrap_future`.
    """

    def __init__(self, networks: Networks, **options: Unpack[Options]) -> None:
        super().__init__(open_pool(networks, **options))
