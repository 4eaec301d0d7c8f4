"""Finds the main line of each game in SGF text.

Many programs break the grammar. A missing first semicolon and a wrongly escaped bracket leave no doubt about the moves,
and are accepted. Any other damage is an error, because reading past it could drop a move or the board size.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_START = re.compile(r"\(\s*(?:;(?=\s*(?:[;()]|[A-Za-z]\w*\s*\[|\Z))|(?=[A-Z]{2}\[))")
_TOKEN = re.compile(r"\s*(?:([;()\[])|([A-Za-z][A-Za-z0-9]*)\s*(?=\[))")
_MAY_FOLLOW = {"(": ";", ";": ";()N", "N": "[", "[": ";()N[", ")": "()"}  # N is a property's name, and [ its value
_END = re.compile(r"\s*\Z")
_ESCAPE_OR_BRACKET = re.compile(r"\\.|\]", re.DOTALL)
_AFTER_VALUE = re.compile(rf"{_TOKEN.pattern}|{_END.pattern}")
_NEXT_PROPERTY = re.compile(r"[;()\s]*[A-Z]+\[[^\\\[\]]*\]|[)\s]+\Z")
_SWALLOWED = re.compile(r"(?:;\s*[A-Za-z]+|(?<![A-Z])(?:B|W|A[BWE]|GM|HA|K[MO]|PL|RU|SZ))\[[^\[\]]*\Z")
_MOVE = re.compile(r";\s*(?:[BW]|Black|White)\s*\[[a-z]{2}\]", re.IGNORECASE)


@dataclass
class Node:
    line: int
    """Where it starts in the file, from 1."""
    properties: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class MainLine:
    nodes: list[Node] = field(default_factory=list)
    error: str | None = None


class _Damage(Exception):
    """Its arguments are the cause, and an index into the text."""


def main_lines(text: str, first_line: int) -> Iterator[MainLine]:
    """`text` holds whole games, and begins on `first_line` of its file."""
    return _Parser(text, first_line).games()


class _Parser:
    def __init__(self, text: str, first_line: int) -> None:
        self._text, self._at = text, 0
        self._counted, self._line = 0, first_line

    def games(self) -> Iterator[MainLine]:
        """After damage, there is no telling a game from a variation, so the error stands for the rest of the text."""
        text, game = self._text, MainLine()
        surplus_parenthesis = text.count(")") > text.count("(")
        try:
            start = self._next_start()
            while start:
                self._at = start.end()
                self._read_tree(game.nodes)
                start = self._next_start()
                if start and surplus_parenthesis and _MOVE.match(text, start.end() - 1):
                    raise _Damage("a variation follows the game's closing parenthesis", start.start())
                yield game
                game = MainLine()
        except _Damage as damage:
            cause, index = damage.args
            place = f"line {self._line_at(index)}, at {text[index : index + 30].strip()!r}"
            yield MainLine(game.nodes, f"the SGF is damaged or cut short: {cause} ({place})")

    def _line_at(self, index: int) -> int:
        self._line += self._text.count("\n", self._counted, index)
        self._counted = index
        return self._line

    def _next_start(self) -> re.Match[str] | None:
        """Skips the text around games, such as a mail's."""
        start = _START.search(self._text, self._at)
        if move := _MOVE.search(self._text, self._at, start.start() if start else len(self._text)):
            raise _Damage("a move is outside the game's parentheses", move.start())
        return start

    def _read_tree(self, nodes: list[Node]) -> None:
        """The main line takes the first variation at each fork, so it is all that comes before the first ")"."""
        nodes.append(Node(self._line_at(self._at)))
        depth, on_main_line, last, name = 1, True, ";", ""
        while depth:
            if _END.match(self._text, self._at):
                raise _Damage("the closing parenthesis is missing", max(self._counted, self._at - 30))
            token = _TOKEN.match(self._text, self._at)
            if not token or (kind := token[1] or "N") not in _MAY_FOLLOW[last]:
                raise _Damage("unexpected text", token.end() - 1 if token else self._at)
            self._at = token.end()
            if kind == "N":
                # Old files have names such as "AddBlack", in which only the capitals count.
                name = token[2].upper() if re.fullmatch("[a-z]+|.[a-z]", token[2]) else re.sub("[a-z]", "", token[2])
            elif kind == "[":
                value = self._read_value()
                if on_main_line:
                    nodes[-1].properties.setdefault(name, []).append(value)
            elif kind == ";" and on_main_line:
                nodes.append(Node(self._line_at(self._at)))
            depth += {"(": 1, ")": -1}.get(kind, 0)
            on_main_line, last = on_main_line and kind != ")", kind

    def _read_value(self) -> str:
        """A bracket ends the value only if more SGF follows it, as it does not in "C[Anne [2d]: hello]".

        An escaped one ends it too if a whole property follows. The backslash was then saved without its own escape, or
        is the second byte of a character in Shift JIS, GBK or Big5.
        """
        text, start = self._text, self._at
        for end in _ESCAPE_OR_BRACKET.finditer(text, start):
            if end[0][-1] == "]" and (_AFTER_VALUE if end[0] == "]" else _NEXT_PROPERTY).match(text, end.end()):
                value, self._at = text[start : end.end() - 1], end.end()
                if swallowed := _SWALLOWED.search(value):
                    raise _Damage("the value before this property is not closed", start + swallowed.start())
                return re.sub(r"\\\n|\\(.)", r"\1", value)
        raise _Damage("a value has no closing bracket", start - 1)
