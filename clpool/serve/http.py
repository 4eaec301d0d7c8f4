"""The Open Inference Protocol and /metrics: a Starlette application, on Hypercorn's HTTP, on the server's listener.

The server accepts the connections itself, so that its limits on their number and on stalls hold here too.
"""

import contextlib
import hmac
import math
from collections.abc import Iterable
from typing import Any, TypeVar, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from clpool import __version__
from clpool.api.options import RequestOptions
from clpool.api.record import Outcome
from clpool.api.result import Result, unwrap
from clpool.errors import DeadlineExceeded, Error, PoolClosed, PoolFull, RequestError
from clpool.network.arrays import check_inputs
from clpool.network.graph import Array
from clpool.pool.model import Model
from clpool.pool.request import Flow
from clpool.serve import open_inference
from clpool.serve.budget import MOST_TRANSFORMS, Reservation
from clpool.serve.metrics import CONTENT_TYPE, Metrics
from clpool.serve.service import Service
from clpool.transport import addresses
from clpool.transport.channel import BROKEN

T = TypeVar("T")

_JSON_SIZE = "Inference-Header-Content-Length"
_STATUSES = {RequestError: 400, PoolFull: 429, DeadlineExceeded: 504}  # and 503 for the rest
_IDLE_SECONDS = 75.0  # longer than proxies and client libraries keep an idle connection
_WRITE_BYTES = 1 << 18
_MAX_STREAMS = 8  # of an HTTP/2 connection. Each has buffers of its own
_BODY_COPIES = 2  # the body, and the tensors taken out of it
_BYTES_A_NUMBER = 16  # read from JSON: 64 bits in its piece, and again once the pieces are joined
_TURN_SECONDS = 1e-3


class _Stream:
    """What Hypercorn needs of a stream. It shields its writes from cancellation, so they are bounded here.

    Its end cancels `scope`, where Hypercorn would keep a dead connection until its idle timeout.
    """

    def __init__(
        self, stream: trio.abc.Stream, raw: trio.SocketStream, stall_timeout: float, scope: trio.CancelScope
    ) -> None:
        self.socket = raw.socket
        self._stream = stream
        self._stall_timeout = stall_timeout
        self._scope = scope

    async def receive_some(self, most: int) -> bytes | bytearray:
        with contextlib.suppress(*BROKEN):
            if data := await self._stream.receive_some(most):
                return data
        self._scope.cancel()
        return b""

    async def send_all(self, data: bytes) -> None:
        for start in range(0, len(data), _WRITE_BYTES):
            with trio.move_on_after(self._stall_timeout) as scope:
                await self._stream.send_all(memoryview(data)[start : start + _WRITE_BYTES])
            if scope.cancelled_caught:
                await self.aclose()
                raise trio.BrokenResourceError

    async def aclose(self) -> None:
        self._scope.cancel()
        await trio.aclose_forcefully(self._stream)


class _Pieces(Response):
    """A response that is handed on a little at a time, since Hypercorn copies what it is given."""

    def __init__(self, document: list[bytes], binaries: list[memoryview]) -> None:
        size = sum(map(len, document))
        headers = {"Content-Length": str(size + sum(map(len, binaries)))}
        if binaries:
            headers[_JSON_SIZE] = str(size)
        super().__init__(headers=headers, media_type="application/octet-stream" if binaries else "application/json")
        self._pieces = [memoryview(piece) for piece in document] + binaries

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        body = bytearray()
        for piece in self._pieces:
            for start in range(0, len(piece), _WRITE_BYTES):
                if len(body) >= _WRITE_BYTES:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    body = bytearray()
                body += piece[start : start + _WRITE_BYTES]
        await send({"type": "http.response.body", "body": body})


class Http:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._metrics = Metrics(service)
        self._own_names = {"localhost", addresses.parse_host("http", service.settings.http).host}
        self._requests = 0
        self._context = WorkerContext(None)
        self._config = Config()
        self._config.keep_alive_timeout = _IDLE_SECONDS
        self._config.keep_alive_max_requests = 1 << 62
        self._config.include_server_header = False
        self._config.h2_max_concurrent_streams = _MAX_STREAMS
        self._config.errorlog = None
        models = [
            Route(f"/v2/models/{{name}}{version}{action}", endpoint, methods=[method])
            for version in ("", "/versions/{version}")
            for action, endpoint, method in (
                ("", self._model_metadata, "GET"),
                ("/ready", self._model_ready, "GET"),
                ("/infer", self._infer, "POST"),
            )
        ]
        self._app = Starlette(
            routes=[
                Route("/v2", self._server_metadata),
                Route("/v2/health/live", self._live),
                Route("/v2/health/ready", self._ready),
                Route("/metrics", self._scrape),
                *models,
            ],
            exception_handlers={HTTPException: _refusal, Error: _refusal, Exception: self._failure},
        )

    async def serve(self, stream: trio.abc.Stream, raw: trio.SocketStream) -> None:
        settings = self._service.settings

        async def close_when_cancelled() -> None:
            try:
                await trio.sleep_forever()
            finally:
                await wrapped.aclose()  # which ends a shielded write

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = settings.greeting_timeout  # until the first request
            wrapped = _Stream(stream, raw, settings.stall_timeout, nursery.cancel_scope)
            nursery.start_soon(close_when_cancelled)
            state = {"flow": Flow(), "scope": nursery.cancel_scope}
            await TCPServer(ASGIWrapper(cast(Any, self._guard)), self._config, self._context, state, cast(Any, wrapped))
            nursery.cancel_scope.cancel()

    async def drain(self) -> None:
        """Close the idle connections now, and the others after their responses."""
        await self._context.terminated.set()

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Checks who is asking. Reads what is left of a refused request, or its sender might never see the refusal."""
        connection: trio.CancelScope = scope["state"]["scope"]
        if scope["type"] != "http":
            connection.cancel()
            return
        unread = True

        async def receiving() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def send_in_time(message: Message) -> None:
            """HTTP/2 may wait for the client's flow control, which no write to the socket would show."""
            with trio.move_on_after(self._service.settings.stall_timeout) as waiting:
                await send(message)
            if waiting.cancelled_caught:
                connection.cancel()

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.body" and unread:
                await send_in_time({**message, "more_body": True})
                with trio.move_on_after(self._service.settings.greeting_timeout):
                    while unread:
                        await receiving()
                if unread:
                    connection.cancel()
                message = {"type": "http.response.body"}
            await send_in_time(message)

        request = Request(scope)
        try:
            self._authorize(request)
        except HTTPException as error:
            await (await _refusal(request, error))(scope, receiving, sending)
            return
        connection.deadline = float("inf")
        scope["until_sent"] = until_sent = contextlib.ExitStack()
        with until_sent, contextlib.suppress(Exception):  # Starlette raises again what `_failure` has dealt with
            await self._app(scope, receiving, sending)

    async def _failure(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            request.state.scope.cancel()
            return Response(status_code=400)
        status = 503 if isinstance(error, MemoryError) else 500
        return JSONResponse({"error": str(self._service.as_error(error))}, status)

    def _authorize(self, request: Request) -> None:
        if token := self._service.token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), token):
                raise HTTPException(401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"})
            return
        # Without a token, only the address keeps others out, and a web page can make a browser here call it.
        host = request.headers.get("Host", "localhost").lower()
        host = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if "Origin" in request.headers or not (host in self._own_names or addresses.is_loopback(host)):
            raise HTTPException(
                403, "without a token, the server answers only to localhost and its own name, and not to web pages"
            )

    async def _server_metadata(self, _: Request) -> Response:
        return JSONResponse({"name": "clpool", "version": __version__, "extensions": ["binary_tensor_data"]})

    async def _live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, _: Request) -> Response:
        return JSONResponse({"ready": self._is_ready()}, 200 if self._is_ready() else 503)

    async def _model_ready(self, request: Request) -> Response:
        name = self._find(request).name
        return JSONResponse({"name": name, "ready": self._is_ready()}, 200 if self._is_ready() else 503)

    def _is_ready(self) -> bool:
        return self._service.ready

    async def _scrape(self, _: Request) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE)

    def _find(self, request: Request) -> Model:
        version = request.path_params.get("version")
        with contextlib.suppress(TypeError, ValueError):
            version = int(cast(str, version))
        try:
            return self._service.find(request.path_params["name"], version)
        except RequestError as error:
            raise HTTPException(404, str(error)) from None

    async def _model_metadata(self, request: Request) -> Response:
        model = self._find(request)
        inputs, outputs = open_inference.describe(model.network.inputs), open_inference.describe(model.network.outputs)
        versions = [str(model.version)]
        return JSONResponse(
            {"name": model.name, "versions": versions, "platform": "clpool", "inputs": inputs, "outputs": outputs}
        )

    async def _infer(self, request: Request) -> Response:
        service = self._service
        self._find(request)
        if service.drain_notice is not None:
            raise PoolClosed("the server is shutting down")
        reserved, others = Reservation(service.memory), self._requests
        request.scope["until_sent"].callback(reserved.release)
        self._requests += 1
        try:
            if others >= service.settings.max_http_requests:
                raise PoolFull(f"the server is full, with {others} HTTP requests in progress; try again")
            return await self._answer(request, reserved)
        except PoolFull:
            self._metrics.overloads.inc()
            raise
        finally:
            self._requests -= 1

    async def _answer(self, request: Request, reserved: Reservation) -> Response:
        body = await self._read_body(request, reserved)
        network = self._find(request).network
        asked = open_inference.decode_request(body, _length(request, _JSON_SIZE, len(body)), network.outputs)
        del body
        self._check_size(open_inference.parsed_bytes(asked, network.inputs))
        inputs = {name: await self._to_array(tensor, reserved) for name, tensor in asked.inputs.items()}
        model = self._find(request)  # a swap may have come meanwhile
        arrays, rows, single = check_inputs(model.network.inputs, inputs)
        size = rows * model.result_bytes + sum(array.nbytes for array in arrays)
        self._check_size(size)
        copies = 1 + MOST_TRANSFORMS if asked.options.get("symmetry") == "all" else 1
        reserved.grow(copies * size + open_inference.response_bytes(asked, model.network.outputs, rows))
        result = await self._evaluate(request.state.flow, model, arrays, rows, asked)
        document = await _collect(open_inference.encode_document(model.name, asked, result, single))
        return _Pieces(document, open_inference.encode_binaries(asked, result))

    async def _to_array(self, tensor: Array | open_inference.JsonTensor, reserved: Reservation) -> Array:
        if not isinstance(tensor, open_inference.JsonTensor):
            return tensor
        reserved.grow(_BYTES_A_NUMBER * math.prod(tensor.shape))
        return tensor.join(await _collect(tensor.pieces()))

    def _check_size(self, size: int) -> None:
        try:
            self._service.check_size(size)
        except RequestError as error:
            raise HTTPException(413, str(error)) from None

    async def _read_body(self, request: Request, reserved: Reservation) -> bytearray:
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise HTTPException(415, "compressed requests are not supported")
        self._check_size(_length(request, "Content-Length", 0))
        body = bytearray()
        with trio.move_on_after(self._service.settings.stall_timeout):
            async with contextlib.aclosing(request.stream()) as chunks:
                async for chunk in chunks:
                    self._check_size(len(body) + len(chunk))
                    reserved.grow(_BODY_COPIES * len(chunk))
                    body += chunk
            return body
        raise HTTPException(408, f"the body did not arrive within {self._service.settings.stall_timeout:g} s")

    async def _evaluate(
        self, flow: Flow, model: Model, arrays: list[Array], rows: int, asked: open_inference.Inference
    ) -> Result:
        core, ended = self._service.core, trio.Event()
        data, form = model.check(dict(zip(model.network.inputs, arrays, strict=True)))
        try:
            record = core.describe(model, form, cast(RequestOptions, asked.options), flow)
        except Error as error:
            self._metrics.observe(model.name, 1, rows, 0, error)
            raise
        record.timeout = asked.timeout or math.inf
        outcomes: list[Outcome] = []

        def end(outcome: Outcome) -> None:
            outcomes.append(outcome)
            ended.set()
            core.dispatcher.poller.interrupt()

        address = core.gateway.submit(record, data, end)
        try:
            await ended.wait()
        finally:
            if not outcomes:
                core.gateway.cancel(address, PoolClosed("the connection has ended"))
        return unwrap(outcomes.pop())


async def _collect(pieces: Iterable[T]) -> list[T]:
    """Other clients have their turns while the pieces are made."""
    collected, since = [], trio.current_time()
    for piece in pieces:
        collected.append(piece)
        if trio.current_time() - since > _TURN_SECONDS:
            await trio.lowlevel.checkpoint()
            since = trio.current_time()
    return collected


def _length(request: Request, header: str, default: int) -> int:
    text = request.headers.get(header, str(default))
    if not (text.isdecimal() and len(text) < 20):
        raise RequestError(f"expected a number of bytes in {header}, got {text!r}")
    return int(text)


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = _STATUSES.get(cast(Any, type(error)), 503)
    return JSONResponse({"error": str(error)}, status, {"Retry-After": "1"} if status in (429, 503) else None)
