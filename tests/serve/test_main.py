"""The settings of a server's own process."""

import subprocess
import sys

CONNECTIONS_COME_AND_GO = """
import collections, weakref
from clpool.serve.main import prepare_process
from clpool.serve.settings import server_settings

class Connection:
    def __init__(self):
        self.parts = [[self] for _ in range(100)]

prepare_process(server_settings())
open_now, uncollected, most = collections.deque(maxlen=1000), weakref.WeakSet(), 0
for _ in range(15_000):
    open_now.append(Connection())
    uncollected.add(open_now[-1])
    most = max(most, len(uncollected))
print(most)
"""


def test_the_cycles_of_long_lived_connections_do_not_pile_up():
    assert 1000 < int(subprocess.check_output([sys.executable, "-c", CONNECTIONS_COME_AND_GO])) < 5000
