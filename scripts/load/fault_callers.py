"""The callers of the fault run, which check every answer. They share their counts between processes."""

import contextlib
import functools
import http.client
import json
import random
import socket
from collections.abc import AsyncIterator, Sequence
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np
import trio

import clpool
from clpool.bench.load import Clients
from clpool.network.accuracy import TOLERANCE
from clpool.transport.addresses import allow_files

BOARDS = 512
WEIGHT_SETS = 3
MOVES = 32
CLIENTS = 3
"""The first lives in the script's own process. The others are killed and stopped."""
PROBLEMS = ("lost", "repeated", "misdelivered", "wrong", "stale", "failed", "over max_outstanding")

_ROWS = (1, 1, 1, 7, 32, 64, 300, 1500)  # the last two are more than a batch, and more than the pool admits
_THREADS = 40  # for HTTP requests, beyond one for each connection
_LIMIT = 5 * TOLERANCE["fp16"]  # for as little as one position; the weights of another version are out by about 1

Inputs = dict[str, np.ndarray]


@functools.cache
def network(seed: int) -> clpool.Network:
    rng = np.random.default_rng(seed)
    tower = clpool.Builder((4, 5, 5), "board")
    tower.input(1, "number", np.int32).add(1).output("next")
    tower.conv(rng.normal(0, 0.2, (8, 4, 3, 3)), rng.normal(0, 0.1, 8)).activation("relu").reshape(-1)
    return tower.dense(rng.normal(0, 0.05, (MOVES, 200))).output("policy").build()


@functools.cache
def boards() -> np.ndarray:
    return (np.random.default_rng(0).random((BOARDS, 4, 5, 5)) < 0.3).astype(np.uint8)


@functools.cache
def policies(seed: int) -> np.ndarray:
    return network(seed).reference({"board": boards(), "number": np.zeros((BOARDS, 1))})["policy"]


class Counts:
    """Counts in shared memory. Each has one writer, so a client can be killed at any time."""

    _COUNTS = ("answered", "cancelled", *PROBLEMS)

    def __init__(self) -> None:
        self._cells = RawArray("q", CLIENTS * len(self._COUNTS))
        self.allowance, self.version, self.finished = (RawArray("q", 1) for _ in range(3))
        """Past the allowance of positions the callers slow to a trickle, so that faults spread over the whole run."""

    def add(self, client: int, name: str, count: int = 1) -> None:
        self._cells[client * len(self._COUNTS) + self._COUNTS.index(name)] += int(count)

    def of(self, client: int, name: str) -> int:
        return self._cells[client * len(self._COUNTS) + self._COUNTS.index(name)]

    def total(self, name: str) -> int:
        return sum(self.of(client, name) for client in range(CLIENTS))


class HttpPool:
    """As much of a pool as `forward`, over the Open Inference Protocol with binary tensors."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[http.client.HTTPConnection] = []

    async def forward(self, inputs: Inputs) -> clpool.Result:
        while (result := await self._attempt(inputs)) is None:
            await trio.sleep(random.random())
        return result

    async def _attempt(self, inputs: Inputs) -> clpool.Result | None:
        connection = self._idle.pop() if self._idle else http.client.HTTPConnection("127.0.0.1", self._port)
        try:
            result = await trio.to_thread.run_sync(_post, connection, inputs, abandon_on_cancel=True)
        except BaseException:
            with contextlib.suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)
            raise
        self._idle.insert(0, connection)
        return result


def _post(connection: http.client.HTTPConnection, inputs: Inputs) -> clpool.Result | None:
    """None if the server is full, and the request should be sent again later."""
    types = {"uint8": "UINT8", "int32": "INT32", "float32": "FP32"}
    tensors = [
        {"name": name, "shape": x.shape, "datatype": types[x.dtype.name], "parameters": {"binary_data_size": x.nbytes}}
        for name, x in inputs.items()
    ]
    head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *(x.tobytes() for x in inputs.values())])
    connection.request("POST", "/v2/models/default/infer", body, {"Inference-Header-Content-Length": len(head)})
    response = connection.getresponse()
    body = response.read()
    if response.status == 429:
        return None
    if response.status != 200:
        raise (clpool.RequestError if response.status == 400 else clpool.Error)(f"{response.status} {body!r}")
    start = int(response.headers["Inference-Header-Content-Length"])
    reply, result = json.loads(body[:start]), clpool.Result()
    result.version = int(reply["model_version"])
    for output in reply["outputs"]:
        end, dtype = start + output["parameters"]["binary_data_size"], {"INT32": "i4", "FP32": "f4"}[output["datatype"]]
        result[output["name"]], start = np.frombuffer(body[start:end], dtype).reshape(output["shape"]), end
    return result


@contextlib.asynccontextmanager
async def reach(address: str | int, connections: int = 1) -> AsyncIterator[Sequence[Any]]:
    """Connections to a server, at an address of the wire protocol or at a loopback port for HTTP."""
    if isinstance(address, int):
        allow_files(connections + _THREADS)
        trio.to_thread.current_default_thread_limiter().total_tokens = connections + _THREADS
        yield [HttpPool(address) for _ in range(connections)]
    else:
        async with Clients(address, connections=connections).connected() as clients:
            yield clients


class Callers:
    """Version v of the network has the weights of `network(v % WEIGHT_SETS)`."""

    def __init__(self, pools: Sequence[Any], counts: Counts, client: int, seed: int) -> None:
        self._pools, self._counts, self._client = pools, counts, client
        self._count = functools.partial(counts.add, client)
        self._random = random.Random(seed)
        self._issued = 0
        self._unended: set[int] = set()
        self._cancellable: set[clpool.Ticket | trio.CancelScope] = set()

    async def run(self, tasks: int) -> None:
        async with trio.open_nursery() as nursery:
            for task in range(max(tasks, len(self._pools))):
                nursery.start_soon(self._call_until_finished, self._pools[task % len(self._pools)])
        for pool in self._pools:
            if not isinstance(pool, HttpPool):
                await pool.join()
        self._count("lost", len(self._unended))

    def cancel(self) -> bool:
        """Cancel what is in flight, if anything is."""
        for waiting in list(self._cancellable):
            waiting.cancel()
        return bool(self._cancellable)

    async def _call_until_finished(self, pool: Any) -> None:
        counts = self._counts
        while not counts.finished[0]:
            if trickle := counts.total("answered") >= counts.allowance[0]:
                await trio.sleep(max(0.2, self._random.random() * len(self._pools) / 100))
            numbers = self._take_numbers(1 if trickle else self._random.choice(_ROWS))
            inputs, oldest = {"board": boards()[numbers % BOARDS], "number": numbers[:, None]}, counts.version[0]
            by_ticket = not isinstance(pool, HttpPool) and self._random.random() < 0.5
            try:
                result = await (self._submit if by_ticket else self._forward)(pool, inputs)
            except clpool.Error as failure:
                self._fail(failure)
                continue
            if result is None:
                self._count("cancelled")
            else:
                self._check(result, numbers, policies(result.version % WEIGHT_SETS)[numbers % BOARDS], oldest)

    def _take_numbers(self, rows: int) -> np.ndarray:
        self._issued += rows
        return np.arange(self._issued - rows, self._issued, dtype=np.int32) * CLIENTS + self._client

    async def _forward(self, pool: Any, inputs: Inputs) -> clpool.Result | None:
        self._cancellable.add(scope := trio.CancelScope())
        try:
            with scope:
                return await pool.forward(inputs)
            return None
        finally:
            self._cancellable.remove(scope)

    async def _submit(self, pool: Any, inputs: Inputs) -> clpool.Result | None:
        self._unended.add(first := int(inputs["number"][0, 0]))
        ticket = await pool.submit(inputs, functools.partial(self._ended, first))
        inputs["board"][...] = 0
        self._count("over max_outstanding", pool.outstanding > pool.max_outstanding)
        self._cancellable.add(ticket)
        try:
            return await ticket.result()
        except clpool.RequestError:
            if ticket.cancelled():
                return None
            raise
        finally:
            self._cancellable.remove(ticket)

    def _ended(self, first: int, _: clpool.Ticket) -> None:
        self._count("repeated", first not in self._unended)
        self._unended.discard(first)

    async def send_extreme(self, value: float) -> None:
        """Half of the positions hold this value in place of 1. Only NaN and infinity may make the request fail."""
        numbers, oldest = self._take_numbers(self._random.choice(_ROWS)), self._counts.version[0]
        inputs = {"board": boards()[numbers % BOARDS].astype(np.float32), "number": numbers[:, None]}
        inputs["board"][::2] = np.where(inputs["board"][::2], value, 0)
        try:
            result = await self._random.choice(self._pools).forward(inputs)
        except clpool.Error as failure:
            if np.isfinite(value) or not isinstance(failure, clpool.RequestError):
                self._fail(failure)
            return
        expected = network(result.version % WEIGHT_SETS).reference(inputs)["policy"]
        self._check(result, numbers, expected, oldest)

    def _fail(self, failure: clpool.Error) -> None:
        print(f"client {self._client}: {failure!r}", flush=True)
        self._count("failed")

    def _check(self, result: clpool.Result, numbers: np.ndarray, expected: np.ndarray, oldest: int) -> None:
        scale = np.abs(expected).max(axis=1, keepdims=True)  # or one huge position would hide the others
        with np.errstate(invalid="ignore"):
            self._count("wrong", not np.abs(result["policy"] / scale - expected / scale).max() <= _LIMIT)
        self._count("answered", len(numbers))
        self._count("misdelivered", not np.array_equal(result["next"][:, 0], numbers + 1))
        self._count("stale", result.version < oldest)


def run_client(address: str | int, counts: Counts, client: int, seed: int) -> None:
    """The whole life of a client process."""

    async def main() -> None:
        async with reach(address) as pools:
            await Callers(pools, counts, client, seed).run(tasks=4)

    trio.run(main)
