"""One caller's answers are its own, whatever other clients do and whatever becomes of the server."""

import pytest

import clpool
from tests.pool.helpers import assert_scaled, numbered, scaled, scaler, wait_until
from tests.serve.servers import ServerThread

X = numbered(1)


@pytest.mark.parametrize("max_shared_bytes", [0, 1 << 30])
def test_a_key_holds_for_one_client_and_exact_inputs_are_shared(max_shared_bytes):
    with (
        ServerThread(scaler(), cache_bytes=1 << 20, max_shared_bytes=max_shared_bytes) as server,
        clpool.BlockingClient(server.address) as first,
        clpool.BlockingClient(server.address) as second,
    ):
        first.forward(numbered(100), key=1)
        assert_scaled(second.forward(X, key=1), X)
        assert_scaled(first.forward(X, key=1), numbered(100))
        first.forward(X)
        second.forward(X)
        with pytest.raises(clpool.RequestError, match="--allow-swap"):
            second.clear_cache()
        cache = server.statistics().cache
        assert (cache.hits, cache.entries) == (2, 3)


@pytest.mark.parametrize("token", ["", "secret"])
def test_changes_through_a_loopback_port_need_a_token(token, tmp_path, monkeypatch):
    monkeypatch.setenv("CLPOOL_TOKEN", token)
    monkeypatch.chdir(tmp_path)
    with (
        ServerThread(scaler(), allow_swap=True, listen=["unix:s", "tcp://127.0.0.1:0"]) as server,
        clpool.BlockingClient(server.addresses[0]) as owner,
        clpool.BlockingClient(server.addresses[1]) as anyone,
    ):
        assert owner.swap(scaled(3)) == 2
        if token:
            assert anyone.swap(scaled(3)) == 3
        else:
            for change in anyone.clear_cache, lambda: anyone.swap(scaled(5)), lambda: anyone.remove("default"):
                with pytest.raises(clpool.RequestError, match="on a port a token"):
                    change()
        assert_scaled(anyone.forward(X), X, 3)


def test_a_restart_that_undoes_a_swap_fails_requests_until_the_next_swap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def serve(factor):
        return ServerThread({"net": scaler(factor), "kept": scaler()}, allow_swap=True, listen=["unix:s"])

    def answers(client):
        return client.submit(X, network="net").result()

    with serve(2):
        trainer = clpool.BlockingClient("unix:s")
        trainer.swap(scaled(3), "net")
        actor = clpool.BlockingClient("unix:s")
    with trainer, actor:
        with serve(3):  # from a file that has the swapped weights
            assert_scaled(answers(actor), X, 3)
            trainer.swap(scaled(4), "net")
            trainer.add("later", scaler())
            wait_until(lambda: "later" in actor.networks)
        waiting = actor.submit(X, network="net")
        with serve(2):
            for ask in waiting.result, lambda: answers(actor), lambda: answers(trainer):
                with pytest.raises(clpool.RequestError, match=r"restarted.*version 2"):
                    ask()
            assert_scaled(actor.forward(X, network="kept"), X)
            trainer.swap(scaled(4), "net")
            trainer.add("last", scaler())
            wait_until(lambda: "last" in actor.networks)
            assert_scaled(answers(actor), X, 4)
