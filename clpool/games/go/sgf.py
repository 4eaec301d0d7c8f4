"""Reads SGF files a game at a time. sgfmill parses each game, and this module plays through its main line."""

import contextlib
import re
from collections.abc import Iterator
from typing import BinaryIO

from clpool.errors import RequestError
from clpool.games.go.grid import COLUMNS
from clpool.games.go.position import Colour, Position
from clpool.games.go.rules import Rules
from clpool.games.records import Game, check_length, title_of

try:
    from sgfmill import sgf_grammar, sgf_properties  # type: ignore[import-untyped]
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("SGF needs sgfmill: run `pip install 'clpool[go]'`", name="sgfmill") from error

Node = dict[str, list[bytes]]

_CHUNK = 1 << 16
_START = re.compile(rb"\(\s*;")
_ROOT = re.compile(rb"\(\s*;\s*(?:GM|FF|SZ|CA)\s*\[[\w:-]*\]", re.IGNORECASE)
_VALUE_OR_NAME = re.compile(rb"\[[^\\\]]*(?:\\.[^\\\]]*)*\]|\b([a-z]+|[A-Z][a-z])(?=\s*\[)", re.DOTALL)
_LARGEST = 26  # sgfmill reads points for square boards only, so they are read for its largest one
_POINTS = sgf_properties.Presenter(_LARGEST, "UTF-8")
_MOVES: dict[str, Colour] = {"B": "black", "W": "white"}


def read_sgf(file: BinaryIO, rules: str | Rules | None, komi: float | None) -> Iterator[Game[Position]]:
    for data in _split(file):
        title = ""
        try:
            nodes = list(sgf_grammar.main_sequence_iter(_parse(data)))
            title = title_of(Black=_text(nodes, "PB"), White=_text(nodes, "PW"))
            game = Game(title, *_replay(nodes, _empty_board(nodes, rules, komi)))
        except RequestError as error:
            game = Game(title, error=str(error))
        yield game


def _split(file: BinaryIO) -> Iterator[bytes]:
    """Each game's bytes. A damaged game, whose parentheses do not close, ends where the next root node starts."""
    pending, at_end = b"", False
    while not at_end:
        chunk = file.read(max(_CHUNK, len(pending)))
        pending, at_end = pending + chunk, not chunk
        while start := _START.search(pending):
            following = _ROOT.search(pending, start.end())
            data = pending[start.start() : following.start() if following else None]
            tokens, end = sgf_grammar.tokenise(data)
            if tokens.count(("D", b"(")) == tokens.count(("D", b")")):
                data = data[:end]
            elif not (following or at_end):
                break
            yield data
            pending = pending[start.start() + len(data) :]
        else:
            pending = pending[-_CHUNK:]  # text between games


def _parse(data: bytes) -> "sgf_grammar.Coarse_game_tree":
    # In Shift JIS and GBK, the second byte of a character can be a bracket or a backslash.
    if charset := re.search(rb"\bCA\s*\[([\w-]+)\]", data, re.IGNORECASE):
        with contextlib.suppress(LookupError, UnicodeError):
            data = data.decode(charset[1].decode()).encode()
    # sgfmill drops the lower-case letters of a property's name, as old files with names like "AddBlack" need.
    data = _VALUE_OR_NAME.sub(lambda match: match[0].upper() if match[1] else match[0], data)
    try:
        return sgf_grammar.parse_sgf_game(data)
    except ValueError as error:
        raise RequestError(f"the SGF is damaged or cut short: {error}") from None


def _text(nodes: list[Node], name: str) -> str:
    """The first value of a property in the main line, or an empty string."""
    raw = next((node[name][0] for node in nodes if name in node), b"")
    return bytes(sgf_grammar.simpletext_value(raw)).decode(errors="replace").strip()


def _empty_board(nodes: list[Node], rules: str | Rules | None, komi: float | None) -> Position:
    if (kind := _text(nodes, "GM")) not in ("", "1"):
        raise RequestError(f"GM[{kind}] is not a game of Go, which is GM[1]")
    if not (size := re.fullmatch(r"(\d{1,3})(?:\s*[:xX]\s*(\d{1,3}))?", _text(nodes, "SZ") or "19")):
        raise RequestError(f"cannot read the board size SZ[{_text(nodes, 'SZ')}]")
    width, height = int(size[1]), int(size[2] or size[1])
    if komi is None:
        komi = _komi(text) if (text := _text(nodes, "KM")) else 0.5 if _handicap(nodes) else None
    return Position((height, width), rules=rules or _text(nodes, "RU") or Rules(), komi=komi)


def _handicap(nodes: list[Node]) -> bool:
    return re.fullmatch(r"[2-9]|[1-9]\d+", _text(nodes, "HA")) is not None


def _komi(text: str) -> float:
    """Chinese records count in stones, which are worth two points: 3.75 means 7.5. Fox writes hundredths, as in 375."""
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)", text):
        raise RequestError(f"cannot read the komi KM[{text}]")
    komi = float(text.replace(",", "."))
    if komi in (275, 325, 350, 375):
        return komi / 50
    if komi in (550, 650, 700, 750):
        return komi / 100
    return 2 * komi if komi in (2.75, 3.25, 3.75) else komi


def _replay(nodes: list[Node], position: Position) -> tuple[list[Position], list[str]]:
    positions: list[Position] = []
    moves: list[str] = []
    for node in nodes:
        try:
            black, white, empty = (_points(node, name, position) for name in ("AB", "AW", "AE"))
            turn = _MOVES.get(_text([node], "PL")[:1].upper().replace("1", "B").replace("2", "W"))
            if not turn and len(black) > 1 and not (moves or white or position.stones) and _handicap(nodes):
                turn = "white"
            if black or white or empty or turn not in (None, position.turn):
                position = position.set_up(black=black, white=white, empty=empty, turn=turn)
            for name in [name for name in node if name in _MOVES]:
                if _MOVES[name] != position.turn:
                    position = position.set_up(turn=_MOVES[name])
                if not moves and name == "W" and not position.stones and _handicap(nodes):
                    raise RequestError(f"HA[{_text(nodes, 'HA')}] gives a handicap, but no AB property places it")
                positions.append(position)
                moves.append(_move(node, name, position))
                position = position.play(moves[-1])
        except RequestError as error:
            raise RequestError(f"move {len(positions)}: {error}" if positions else error) from None
        check_length(len(moves))
    return [*positions, position], moves


def _move(node: Node, name: str, position: Position) -> str:
    value = node[name][0].strip().lower()
    if value in (b"", b"pass") or (value == b"tt" and max(position.size) <= 19):
        return "pass"
    points = _points(node, name, position)
    if len(points) != 1:
        raise RequestError(f"expected one point in {name}, got {len(points)}")
    return points[0]


def _points(node: Node, name: str, position: Position) -> list[str]:
    """A property's points, as GTP writes them."""
    (height, width), names = position.size, []
    for value in filter(bytes.strip, node.get(name, [])):
        try:
            points = [(_LARGEST - 1 - row, column) for row, column in _POINTS.interpret("AB", [value.strip().lower()])]
        except ValueError:
            points = []
        if not points or any(row >= height or column >= width for row, column in points):
            raise RequestError(f"{name}[{value[:20].decode(errors='replace')}] is not on the {width}x{height} board")
        names += [f"{COLUMNS[column]}{height - row}" for row, column in points]
    return names
