"""A client whose server reads more slowly than it asks."""

import threading

import pytest
import trio
import trio.testing

import clpool
from tests.pool.helpers import assert_scaled, numbered, scaler, until
from tests.serve.servers import ServerThread

TIMEOUT = 8000.0
ROWS = 60_000


@pytest.fixture
def clock():
    return trio.testing.MockClock(rate=1)


@pytest.mark.parametrize("congested", [False, True])
async def test_a_request_that_waits_long_makes_way_only_once_others_have_expired(clock, congested):
    inputs, stopped, go_on = numbered(0, ROWS), threading.Event(), threading.Event()

    def stop_reading():
        stopped.set()
        go_on.wait()

    with ServerThread(scaler(), max_shared_bytes=0, max_outstanding=2**16) as server:
        async with clpool.connect(server.address) as client:
            client._session.max_rows *= 16  # so that the socket is the limit
            channel = client._session.link.channel
            server._token.run_sync_soon(stop_reading)
            try:
                await until(stopped.is_set)
                ahead = [client.submit_nowait(inputs)]
                while not channel.unsent:
                    ahead.append(client.submit_nowait(inputs))
                if congested:
                    expiring = client.submit_nowait(numbered(1), timeout=TIMEOUT)
                    clock.jump(TIMEOUT)
                    with pytest.raises(clpool.DeadlineExceeded, match="no result after"):
                        await expiring.result()
                untimed, old = client.submit_nowait(numbered(2)), client.submit_nowait(numbered(3), timeout=TIMEOUT)
                clock.jump(TIMEOUT / 4)
                new = client.submit_nowait(numbered(4), timeout=TIMEOUT)
                for ticket in ahead:
                    ticket.cancel()
            finally:
                go_on.set()
            assert_scaled(await untimed.result(), numbered(2))
            assert_scaled(await new.result(), numbered(4))
            if congested:
                with pytest.raises(clpool.DeadlineExceeded, match="too busy"):
                    await old.result()
            else:
                assert_scaled(await old.result(), numbered(3))
