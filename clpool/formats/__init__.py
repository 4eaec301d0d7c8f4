"""Turns a file into a Network. The format is told by content, and its reader is imported only then."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

from clpool.errors import NetworkError
from clpool.formats.detect import HEAD_BYTES, detect
from clpool.formats.protobuf import read_message
from clpool.formats.stream import MAX_BYTES, Stream, check_size, truncated
from clpool.network.builtin import PREFIX, builtin
from clpool.network.graph import Graph
from clpool.network.load_options import Board, LoadOptions, Outputs, Shapes, check_names, load_options
from clpool.network.network import Network


@runtime_checkable
class _ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


class _ONNXProgram(Protocol):
    @property
    def model_proto(self) -> _ModelProto: ...


Loadable = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | _ModelProto | _ONNXProgram


def load(source: Loadable, *, board: Board = None, outputs: Outputs = None, shapes: Shapes = None) -> Network:
    """Read an ONNX, KataGo, Lc0, Leela Zero or saved network, gzipped or not, or make one such as "builtin:chess-6x64".

    `source` is a path, a file's contents, a binary file, an `onnx.ModelProto` or what `torch.onnx.export` returns.
    `outputs` names the outputs to compute. `shapes` maps inputs to the shape of one position, where an ONNX model
    leaves that open. `board`, a size or (height, width), does so for a KataGo network or an ONNX model's board axes.
    Raises NetworkError, which names the file and the cause.

    Text files may have CRLF line ends, blank lines and a byte-order mark. If an ONNX model's path is a symbolic link,
    its external data may lie beside either the link or its target. Bytes and a ModelProto must hold their own weights.
    """
    return _load(source, load_options(board, outputs, shapes), None)


def load_successor(source: Loadable, old: Network | None) -> Network:
    """A file that is to replace `old`. It keeps what no file can say: the options of `load`, and the symmetries."""
    return _load(source, old._load_options if old else LoadOptions(), old)


def load_bytes(
    data: bytes,
    name: str = "network",
    *,
    board: Board = None,
    outputs: Outputs = None,
    shapes: Shapes = None,
    old: Network | None = None,
) -> Network:
    """As `load` or `load_successor`, under a name. It opens no file, so ONNX with external data is refused."""
    return _load(data, old._load_options if old else load_options(board, outputs, shapes), old, name)


def _load(source: Any, options: LoadOptions, old: Network | None, name: str = "network") -> Network:
    if isinstance(source, str) and source.startswith(PREFIX):
        network = builtin(source)
        with _blaming(source):
            return _apply(network, options, old)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if "\0" in str(path):
            raise NetworkError(f"{str(path)!r}: a path cannot hold a null character")
        with _blaming(_printable(str(path))), path.open("rb") as file:
            check_size(os.fstat(file.fileno()).st_size, MAX_BYTES)
            return _apply(_read(file, _folders(path), _printable(path.name), options, old), options, old)
    source = getattr(source, "model_proto", source)
    if isinstance(source, _ModelProto):
        source = source.SerializeToString()
    if isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
        raise NetworkError(
            'expected a path, a name such as "builtin:chess-6x64", bytes, a file opened in binary mode or an ONNX'
            f" model, got {type(source).__name__}"
        )
    folders: Sequence[Path] = ()
    if isinstance(getattr(source, "raw", source), io.FileIO) and isinstance(source.name, str | os.PathLike):
        folders, name = _folders(Path(source.name)), _printable(Path(source.name).name)
    with _blaming(name):
        return _apply(_read(io.BufferedReader(_Borrowed(source)), folders, name, options, old), options, old)


class _Borrowed(io.RawIOBase):
    """The caller's file, which needs only a `read` method, and stays open when its wrapper is collected."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), 1 << 20))
        buffer[: len(data)] = data
        return len(data)


def _folders(path: Path) -> Sequence[Path]:
    """Where a model's external data may lie: beside the file that the path leads to, or beside the link to it."""
    return path.resolve().parent, path.parent


def _read(
    file: io.BufferedReader, folders: Sequence[Path], name: str, options: LoadOptions, old: Network | None
) -> Network:
    stream = Stream(gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file)
    stream.skip(codecs.BOM_UTF8)
    match detect(stream.peek(HEAD_BYTES)):
        case "clpool":
            from clpool.formats.saved import read_saved

            return read_saved(stream)
        case "katago":
            from clpool.formats.katago import read_katago

            board = options.board or (19, 19)
            planes = old.inputs["spatial"].shape if old and "spatial" in old.inputs else options.shapes.get("spatial")
            if planes and len(planes) == 3:
                board = load_options((planes[1], planes[2])).board or board
            return read_katago(stream, name, board, options.outputs)
        case "leela_zero":
            from clpool.formats.leela_zero import read_leela_zero

            return read_leela_zero(stream, name)
        case "lc0":
            from clpool.formats.lc0 import read_lc0

            return read_lc0(read_message(stream), name, options.outputs)
        case "onnx":
            from clpool.formats.onnx import read_onnx

            return read_onnx(read_message(stream), folders, name, options)


def _apply(network: Network, options: LoadOptions, old: Network | None) -> Network:
    """Keep the chosen outputs. A `board` or shape that the reader had no use for passes if it says what is so."""
    inputs = ", ".join(f"{name} {list(spec.shape)}" for name, spec in network.inputs.items())
    shapes = {name: spec.shape for name, spec in network.inputs.items()}
    if old is None and (board := options.board) and not any(board in (s[-2:], s[:2]) for s in shapes.values()):
        raise NetworkError(
            "only KataGo networks and ONNX models with free board axes can be built for another board,"
            f" here {board[0]}x{board[1]}; this one takes {inputs}"
        )
    check_names("shapes", options.shapes, shapes)
    if any(shapes[name] != shape for name, shape in options.shapes.items()):
        raise NetworkError(f"shapes gives {options.shapes}, but this network takes {inputs}")
    if options.outputs is not None:
        network = _with_outputs(network, options.outputs)
    if old is not None and old._symmetries and (network.inputs, network.outputs) == (old.inputs, old.outputs):
        network._symmetries = old._symmetries
    if options != LoadOptions():  # otherwise a saved network keeps those that it was first loaded with
        network._load_options = options
    return network


def _with_outputs(whole: Network, names: Sequence[str]) -> Network:
    check_names("outputs", names, whole.outputs)
    graph = whole._graph
    graph = Graph(graph.inputs, {name: graph.outputs[name] for name in names})
    network = Network(graph, whole.description, whole._sampler, whole.metadata)
    if (symmetries := whole._symmetries) is not None:
        tables = {name: table for name, table in symmetries.outputs.items() if name in names}
        network._symmetries = replace(symmetries, outputs=tables)
    return network


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Make whatever a file can cause into a NetworkError that names it."""
    try:
        yield
    except NetworkError as error:
        raise NetworkError(f"{name}: {error}") from None
    except MemoryError:
        raise NetworkError(f"{name}: there is not enough memory to read it") from None
    except EOFError:
        raise NetworkError(f"{name}: {truncated()}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise NetworkError(f"{name}: the gzip data is damaged ({error}); copy or download it again") from None
    except OSError as error:
        raise NetworkError(f"{name}: cannot read the file: {error.strerror or error}") from error


def _printable(path: str) -> str:
    """A file's name need not be valid Unicode, but messages and descriptions must be."""
    return path.encode(errors="backslashreplace").decode()
