"""Splits PGN into games, and each game's main line into moves. A line of FEN or EPD is a game too.

python-chess's reader skips what it does not know, so it would read German "Sf3" as the pawn move f3, and drop "cd ed".
Here every word of the main line is a move, a known annotation or an error.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from clpool.games import text

_LEGACY_ENCODINGS = ("cp1252", "cp1251")  # the superset of the standard's Latin-1, and Cyrillic
# Where a game's bytes start. Lines of FEN are decoded a hundred at a time.
_START = re.compile(rb'(?<=[\r\n])(?: *\[Event | *1\. ?[a-zA-Z]|(?:[ "]*\w+/\w+/[^\r\n]*[\r\n]+){1,100})')
_SYMBOLS = str.maketrans(
    "♔♕♖♗♘♚♛♜♝♞\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}\N{NON-BREAKING HYPHEN}\N{MULTIPLICATION SIGN}…",
    "KQRBNKQRBN----x.",
    "♙♟\N{ZERO WIDTH SPACE}\N{SOFT HYPHEN}\x1a",
)

_SAN = r"[KQRBN]?[a-h]?[1-8]?[-x:]?[a-h][1-8](?:[=/]?[QRBNqrbn]|\([QRBN]\))?|[O0]-[O0](?:-[O0])?"
_SEVEN_TAG_ROSTER = frozenset({"event", "site", "date", "round", "white", "black", "result"})
_TAG = re.compile(r'\s*\[\s*(\w+)\s*["“]((?:[^"\\\[]|\[(?!\s*\w+\s*["“])|\\.|"(?!\s*\]))*?)["”]\s*\]')
_BROKEN_TAG = re.compile(rf"\s*\[\s*(?!(?:{_SAN})\b)[^\W\d]")
_NEEDED_TAG = re.compile(r"\[\s*(?:fen|variant)\b", re.IGNORECASE)
_POSITION = re.compile(r"[^{;]*?(?:[1-8pnbrqk]/[1-8pnbrqk]{0,8}){5}", re.IGNORECASE)
# What tells the first line of moves from a heading: in a game without tags, and in one with them.
_FIRST_MOVE = re.compile(rf"[\s\d.]*(?:{_SAN})(?!\w)|\s*1\s*\.|.?[^{{\[]*\b1\.\s*(?:{_SAN})(?!\w)", re.IGNORECASE)
_MOVETEXT = re.compile(rf"\s*(?:[(*]|\d+\s*\.|[01½][-/][012½]|--)|.?[^{{\[]*\b(?:{_SAN})\b", re.IGNORECASE)
_COMMENT_OR_TAG = re.compile(r"[{\[]")
_TOKEN = re.compile(
    r"(?P<comment>\{[^}]*\}?|;.*|\[%[^\[\]]*\])"
    r"|(?P<result>1-0|0-1|1/2(?:\s*-\s*1/2)?|[½\u0405]\s*-\s*[½\u0405]|\*)"  # U+0405 is the byte of ½ read as Cyrillic
    rf"|(?P<move>{_SAN}|[a-h][x:]?[a-h](?:=?[QRBN])?|Z0|0000|(?<![^\s.])--)(?=e\.?p\b|(?!-?\w))"
    r"|(?!\d{4,5}\b(?!\s*\.))(?P<number>\d{1,5})(?:\s*\.|(?![\w-]))"  # not a move in numeric notation, as 5254 is
    r"|(?P<variation>[()])"
    # Before a square, a question mark is a lost figurine, and an N is a knight and not a novelty.
    r"|(?P<annotation>\$\d+|[-+=/#!.,:~±∓⩲⩱∞□⨀→↑⇆†‡‼⁇⁈⁉]|\?(?![a-hx])|N\b(?!\W*[a-hx])"
    r"|(?:e\.?\s?p|TN|(?:check|stale)?mate|drawn?|(?:(?:white|black)\s+)?(?:resigns|wins))\b)"
    r"|(?P<unknown>[^\s(){][^\s(){\[]*)",
    re.IGNORECASE,
)


class Move(NamedTuple):
    san: str
    number: int | None
    """The move number that is written before it."""
    line: int


@dataclass
class GameText:
    setup_line: int
    """The line that gives its first position or its variant. Lines count from 1."""
    tags: dict[str, str] = field(default_factory=dict)
    """By lower-case name. A line of FEN or EPD has only "fen"."""
    moves: list[Move] = field(default_factory=list)
    result: str | None = None
    recased: bool = False
    """Whether a move was in the wrong letter case, so that case cannot tell a bishop from a pawn on the b-file."""
    error: str | None = None


def split_games(file: BinaryIO) -> Iterator[GameText]:
    """A game ends where the next one's tags begin. Without tags, a new first move or position ends it."""
    splitter, lines = _Splitter(), ""
    for data in text.split(file, _START):
        for line in (lines := text.decode(data, _LEGACY_ENCODINGS)).removesuffix("\n").split("\n"):
            splitter.feed(line.translate(_SYMBOLS))
            yield from splitter.take()
    if not lines.endswith("\n"):
        splitter.end_within_line(lines)
    splitter.next_game()
    yield from splitter.take()


class _Splitter:
    def __init__(self) -> None:
        self._finished: list[GameText] = []
        self._game = GameText(1)
        self._line = 0
        self._after_blank = False
        self._in_movetext = False
        self._lone_position = False
        """Whether the game began with a line of FEN or EPD."""
        self._comment: int | None = None
        """The line on which an open comment began."""
        self._variations: list[int] = []
        """The lines on which the open variations began."""
        self._number: int | None = None
        self._has_results = False
        """Whether the game before this one had a result both in its tags and after its moves."""

    def take(self) -> list[GameText]:
        finished, self._finished = self._finished, []
        return finished

    def end_within_line(self, last: str) -> None:
        """A game that is typed or pasted often has no result, but one that a program wrote has lost it."""
        game = self._game
        exported = self._has_results or (game.tags.keys() >= _SEVEN_TAG_ROSTER and game.tags["result"] != "*")
        if exported and "event" in game.tags and not (game.result or last.rstrip().endswith("#")):
            self._fail("the file is cut short: its last game has no result")

    def next_game(self) -> None:
        if self._comment:
            self._fail("a comment has no closing brace", self._comment)
        if self._variations:
            self._fail("a variation has no closing parenthesis", self._variations[0])
        if self._game.tags or self._game.moves or self._game.error:
            self._finished.append(self._game)
            self._has_results = bool(self._game.result and "result" in self._game.tags)
        self._game, self._comment, self._variations, self._number = GameText(self._line), None, [], None
        self._in_movetext = self._lone_position = False

    def feed(self, line: str) -> None:
        self._line += 1
        if self._comment and (tag := _TAG.match(line)) and tag[1].lower() == "event":
            self.next_game()
        if self._comment:
            if "}" in line:
                self._comment = None
                self._read_tokens(line.partition("}")[2])
        elif line.strip() and line.lstrip()[0] not in "%;#":
            self._read_line(line)
        self._after_blank = not line.strip()

    def _read_line(self, line: str) -> None:
        if _TAG.match(line):
            self._read_tokens(line)
        elif _BROKEN_TAG.match(line):
            if self._game.result or (self._in_movetext and self._after_blank):
                self.next_game()
            self._read_tokens(line if self._in_movetext or _NEEDED_TAG.search(line) else line.partition("]")[2])
        elif _POSITION.match(line) or (self._lone_position and not self._in_movetext and not _MOVETEXT.match(line)):
            self.next_game()
            self._game.tags["fen"], self._lone_position = line, True
        else:
            self._read_tokens(line)

    def _read_tokens(self, line: str) -> None:
        at = 0
        while token := _TOKEN.search(line, at):
            kind, word, at = token.lastgroup, token[0], token.end()
            if word[0] == "[" and (tag := _TAG.match(line, token.start())):
                self._read_tag(tag[1].lower(), re.sub(r'\\(["\\])', r"\1", tag[2]))
                at = tag.end()
            elif kind == "comment":
                self._comment = self._line if word[0] == "{" and word[-1] != "}" else None
            elif _NEEDED_TAG.match(line, token.start()):
                self._fail(f"cannot read the tag {line[token.start() :][:100]!r}")
            elif self._in_movetext or (_MOVETEXT if self._game.tags else _FIRST_MOVE).match(line, token.start()):
                self._in_movetext = True
                if kind == "variation":
                    self._nest(word)
                elif kind != "annotation" and not self._variations:
                    self._read_word(token)
            else:  # a heading above the game, or a remark among its tags
                at = mark.start() if (mark := _COMMENT_OR_TAG.search(line, at)) else len(line)

    def _read_tag(self, name: str, value: str) -> None:
        repeated = name in self._game.tags and (self._after_blank or name in ("event", "fen"))
        if self._in_movetext or self._lone_position or repeated:
            self.next_game()
        self._game.tags[name] = value
        if name in ("fen", "variant"):
            self._game.setup_line = self._line

    def _nest(self, parenthesis: str) -> None:
        if parenthesis == "(":
            self._variations.append(self._line)
        elif self._variations:
            self._variations.pop()
        elif not self._game.result:
            self._fail("a closing parenthesis ends no variation")

    def _read_word(self, token: re.Match[str]) -> None:
        kind, word, game = token.lastgroup, token[0], self._game
        if kind == "number":
            self._number = int(token["number"])
            apart = game.result or (token.start() == 0 and (self._after_blank or not game.tags) and game.moves)
            if apart and re.match(rf"1\s*(?:\.(?!\s*\.)|{_SAN})", token.string[token.start() : token.end() + 9]):
                self.next_game()
                self._in_movetext, self._number = True, 1
        elif game.result:  # a remark may follow, or the next game's heading
            if kind == "move" and re.search(r"\d", word):
                self._fail(f"the move {word!r} comes after the result")
        elif kind == "result":
            game.result = word
        elif kind == "move":
            game.moves.append(Move(self._tidy(word), self._number, self._line))
            self._number = None
        else:
            self._fail(f"cannot read the move {word[:100]!r}: expected English algebraic notation")

    def _tidy(self, word: str) -> str:
        """A move as python-chess takes it."""
        if re.match("[oO0]-", word):
            return word.upper().replace("0", "O")
        if not re.fullmatch(rf"(?!bb)(?:{_SAN})|[a-h][x:]?[a-h](?:=?[QRBN])?|Z0|0000|--", word):
            self._game.recased = True
            word = word.capitalize() if re.match("[kqrnz]|b[a-hx]", word.lower()) else word.lower()
        return re.sub("[/()]", "", word.replace(":", "x"))

    def _fail(self, cause: str, line: int | None = None) -> None:
        self._game.error = self._game.error or f"{cause} (line {line or self._line})"
