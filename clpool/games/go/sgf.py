"""Reads SGF files a game at a time: the board, the rules and the komi, and then the main line's stones and moves."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from clpool.errors import RequestError
from clpool.games import text
from clpool.games.go.grid import COLUMNS
from clpool.games.go.position import Colour, Position
from clpool.games.go.rules import Rules, name_of, rules_named
from clpool.games.go.sgf_syntax import MainLine, Node, main_lines
from clpool.games.records import Game, check_length, title_of

_LEGACY_ENCODINGS = ("cp1252", "cp1251", "cp932", "gb18030", "cp949", "big5hkscs")
# A node with a property that only a game's first node may have.
_ROOT = re.compile(
    rb"\((?!\s*;\s*[BW]\[)(?:\s*;)?(?:\s*[A-Z]+\[[^\[\]]*\]){0,30}?\s*(?:GM|FF|SZ|CA|GK)\s*\[[\w:-]*\]", re.IGNORECASE
)
_CHARSET = re.compile(rb"(?<![A-Z])CA\s*\[([\w-]+)\]", re.IGNORECASE)
_MOVES: dict[str, Colour] = {"B": "black", "W": "white"}
_OTHER_RULES = "choose the rules with --rules, or rules= in Python"
_OTHER_KOMI = "give the komi with --komi, or komi= in Python"


def read_sgf(file: BinaryIO, rules: str | Rules | None, komi: float | None) -> Iterator[Game[Position]]:
    line = 1
    for data in text.split(file, _ROOT):
        charset = _CHARSET.search(data)
        games = text.decode(data, _LEGACY_ENCODINGS, charset[1] if charset else b"")
        yield from (_read_game(main_line, rules, komi) for main_line in main_lines(games, line))
        line += games.count("\n")


def _read_game(main_line: MainLine, rules: str | Rules | None, komi: float | None) -> Game[Position]:
    nodes = main_line.nodes
    title = title_of(Black=_first(nodes, "PB"), White=_first(nodes, "PW"))
    if main_line.error:
        return Game(title, error=main_line.error)
    positions: list[Position] = []
    moves: list[str] = []
    node = nodes[0]
    try:
        position, handicap = _empty_board(nodes, rules, komi), _handicap(nodes)
        for node in nodes:
            position = _set_up(node, position, is_handicap=handicap > 1 and not moves)
            for name in [name for name in node.properties if name in _MOVES]:
                if _MOVES[name] != position.turn:
                    position = position.set_up(turn=_MOVES[name])
                if handicap > 1 and not moves and name == "W" and not position.stones:
                    raise RequestError(f"HA[{handicap}] gives a handicap, but no AB property places it")
                positions.append(position)
                check_length(len(positions))
                moves.append(_move(node, name, position))
                position = _play(position, moves[-1])
    except RequestError as error:
        move = f"move {len(positions)}: " if positions else ""
        return Game(title, error=f"{move}{error} (line {node.line})")
    return Game(title, [*positions, position], moves)


def _values(nodes: list[Node], name: str) -> list[str]:
    """A property's values along the main line, apart from empty ones."""
    return [" ".join(value.split()) for node in nodes for value in node.properties.get(name, []) if value.strip()]


def _first(nodes: list[Node], name: str) -> str:
    return next(iter(_values(nodes, name)), "")


def _handicap(nodes: list[Node]) -> int:
    return int(stones[0]) if (stones := re.match(r"\d{1,3}", _first(nodes, "HA"))) else 0


def _empty_board(nodes: list[Node], rules: str | Rules | None, komi: float | None) -> Position:
    if (kind := _first(nodes, "GM")) not in ("", "1"):
        raise RequestError(f"GM[{kind}] is not a game of Go, which is GM[1]")
    sizes = "][".join(dict.fromkeys(_values(nodes, "SZ")))
    if not (size := re.fullmatch(r"(\d{1,3})(?:\s*[:xX]\s*(\d{1,3}))?", sizes or "19")):
        raise RequestError(f"cannot read the board size SZ[{sizes[:100]}]")
    width, height = int(size[1]), int(size[2] or size[1])
    try:
        rules = rules or rules_named(_first(nodes, "RU") or "tromp-taylor")
    except RequestError as error:
        raise RequestError(f"{error}; {_OTHER_RULES}") from None
    return Position((height, width), rules=rules, komi=_komi(nodes, width * height) if komi is None else komi)


def _komi(nodes: list[Node], area: int) -> float | None:
    """The komi in points, or None for the usual one under the rules."""
    # The Nihon Ki-in and Sina put it in KO, in which old programs note a ko's point.
    written = [("KM", value) for value in _values(nodes, "KM")]
    written = written or [("KO", value) for value in _values(nodes[:1], "KO") if not re.fullmatch("[a-z]{2}", value)]
    if not written:
        set_up = _values(nodes[:2], "AB"), _values(nodes[:2], "AW")
        return 0.5 if _handicap(nodes) or (len(set_up[0]) > 1 and not set_up[1]) else None
    from_fox = any("foxwq" in program.lower() for program in _values(nodes, "AP"))
    chinese = bool(re.match("chin|cn|中", _first(nodes, "RU").lower()))
    komi, *others = {_points_of(value, from_fox, chinese) for _, value in written}
    if komi is None or others or abs(komi) > area:
        quoted = "".join(f"{name}[{value}]" for name, value in written)
        raise RequestError(f"cannot read the komi {quoted[:100]}; {_OTHER_KOMI}")
    # Fox marks a game without komi by HA[1]. It writes KM[0] in even games, which a whole-number margin rules out.
    is_even = from_fox and not _handicap(nodes) and not re.fullmatch(r"[BW]\+\d+(?:\.0*)?", _first(nodes, "RE"))
    return None if komi == 0 and is_even else komi


def _points_of(value: str, from_fox: bool, chinese: bool) -> float | None:
    """Chinese records count in stones, which are worth two points: 3.75 means 7.5. Fox writes hundredths, as in 375."""
    if words := re.fullmatch(
        r"(?:黒|黑|흑)?\s*(\d{1,2}(?:\.5)?)\s*[目집]\s*([半반]?)", value
    ):  # "Black gives 6½ points"
        return float(words[1]) + (0.5 if words[2] else 0)
    if not re.fullmatch(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)", value):
        return None
    komi = float(value.replace(",", "."))
    if komi % 25 == 0 and (from_fox or abs(komi) > 250):
        komi /= 100
        in_stones = abs(komi) <= 4 and (chinese or abs(komi) > 2.5)
    else:
        in_stones = abs(komi) in (2.25, 2.75, 3.25, 3.75)
    return 2 * komi if in_stones else komi


def _set_up(node: Node, position: Position, is_handicap: bool) -> Position:
    black, white, empty = (_points(node, name, position) for name in ("AB", "AW", "AE"))
    player = _first([node], "PL")
    turn = _MOVES.get(player[:1].upper().replace("1", "B").replace("2", "W"))
    if player and not turn:
        raise RequestError(f"cannot read the side to move PL[{player[:20]}]")
    if not turn and is_handicap and black and not white:
        turn = "white"
    if black or white or empty or turn not in (None, position.turn):
        return position.set_up(black=black, white=white, empty=empty, turn=turn)
    return position


def _play(position: Position, move: str) -> Position:
    try:
        return position.play(move)
    except RequestError as error:
        if move in position.stones:
            raise
        raise RequestError(f"{error} under {name_of(position.rules)} rules; {_OTHER_RULES}") from None


def _move(node: Node, name: str, position: Position) -> str:
    values = [value.strip().lower() for value in node.properties[name]]
    if values in ([""], ["pass"]) or (values == ["tt"] and max(position.size) <= 19):
        return "pass"
    points = _points(node, name, position)
    if len(points) != 1 or len(values) != 1:
        raise RequestError(f"expected one point in {name}[{']['.join(values)[:100]}]")
    return points[0]


def _points(node: Node, name: str, position: Position) -> list[str]:
    """A property's points, as GTP writes them. A value is a column and a row from the top left, or two corners."""
    (height, width), names = position.size, []
    for value in dict.fromkeys(_values([node], name)):
        letters = value.lower().replace(":", "") if re.fullmatch("[a-zA-Z]{2}(?::[a-zA-Z]{2})?", value) else ""
        columns, rows = ([ord(letter) - ord("a") for letter in letters[axis::2]] for axis in (0, 1))
        if not letters or max(columns) >= width or max(rows) >= height:
            raise RequestError(f"{name}[{value[:20]}] is not on the {width}x{height} board")
        for row in range(min(rows), max(rows) + 1):
            names += [f"{column}{height - row}" for column in COLUMNS[min(columns) : max(columns) + 1]]
    return names
