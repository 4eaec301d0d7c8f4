"""Splits a PGN file into games, and tidies each for python-chess.

python-chess skips what it does not know, so it would read "nf3" or German "Sf3" as the pawn move f3. It also ends a
game at any blank line, and at nothing else.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_TAG = re.compile(r'\s*\[\s*(\w+)\s+"((?:[^"\\]|\\.|"(?!\s*\]))*)"\s*\]')
_COMMENT = re.compile(r"\{[^}]*\}|;.*|(\{.*)")
_RESULT = re.compile(r"(?:1-0|0-1|1/2-1/2|½-½|\*)\s*$")
_FIRST_MOVE = re.compile(r"\s*1\.(?!\s*\.)")
_WORD = re.compile(r"[^\W\d_][\w=-]*")
_SAN = r"(?!bb)[KQRBN]?[a-h]?[1-8]?[-x]?[a-h][1-8](?:=?[QRBNqrbn])?|O-O(?:-O)?"
_CLEAN, _ANY_CASE = re.compile(_SAN), re.compile(_SAN.removeprefix("(?!bb)"), re.IGNORECASE)
_FIGURINES = str.maketrans("♔♕♖♗♘♚♛♜♝♞\N{EN DASH}", "KQRBNKQRBN-", "♙♟")


@dataclass
class GameText:
    tags: dict[str, str] = field(default_factory=dict)
    """By lower-case name."""
    lines: list[str] = field(default_factory=list)
    """The movetext, without comments."""
    recased: bool = False
    """Whether a move was in the wrong letter case, so that case cannot tell a bishop from a pawn on the b-file."""
    error: str | None = None

    def __str__(self) -> str:
        tags = [f'[{name} "{self.tags[name.lower()]}"]' for name in ("Variant", "FEN") if name.lower() in self.tags]
        return "\n".join([*tags, "", " ".join(self.lines) or "*"])

    def add(self, movetext: str) -> None:
        self.lines.append(_WORD.sub(self._tidy, movetext.translate(_FIGURINES)))

    def _tidy(self, match: re.Match[str]) -> str:
        word = match[0]
        if _CLEAN.fullmatch(word):
            return word
        if _ANY_CASE.fullmatch(word):
            self.recased = True
            if word[0] in "oO":
                return word.upper()
            return word.capitalize() if re.match("[kqrn]|b[a-hx]", word.lower()) else word.lower()
        if not _CLEAN.match(word) and re.search(r"[a-zA-Z]\d", word) and word != "Z0":  # Z0 is a null move
            self.error = self.error or f"cannot read the move {word!r}: expected English algebraic notation"
        return word


def starts_game(line: str) -> bool:
    return bool(_TAG.match(line) or _FIRST_MOVE.match(line))


def split_games(lines: Iterable[str]) -> Iterator[GameText]:
    """A game ends where the next one's tags begin. Without tags, its result or a new first move ends it."""
    game, in_comment, after_blank, depth = GameText(), False, False, 0
    for line in lines:
        tag = _TAG.match(line)
        if in_comment and tag and tag[1].lower() == "event":
            game.error, in_comment = "a comment has no closing brace", False
        if in_comment:
            if "}" not in line:
                continue
            line, tag, in_comment = line.partition("}")[2], None, False
        if tag:
            starts_game = bool(game.lines or game.error) or (after_blank and tag[1].lower() in game.tags)
        else:
            ended = bool(game.lines) and depth <= 0 and (after_blank or _RESULT.search(game.lines[-1]) is not None)
            starts_game = ended and _FIRST_MOVE.match(line) is not None
        if starts_game:
            yield from _finished(game, depth)
            game, depth = GameText(), 0
        after_blank = not line.strip()
        while tag := _TAG.match(line):
            game.tags[tag[1].lower()] = tag[2]
            line = line[tag.end() :]
        if line.startswith("%"):
            continue
        in_comment = any(_COMMENT.findall(line))
        if movetext := _COMMENT.sub(" ", line).strip():
            if movetext.startswith("["):
                if re.match(r"\[\s*(fen|variant)\b", movetext, re.IGNORECASE):
                    game.error = f"cannot read the tag {movetext!r}"
            elif game.lines or _starts_movetext(movetext, has_tags=bool(game.tags)):
                depth += movetext.count("(") - movetext.count(")")
                game.add(movetext)
    if in_comment:
        game.error = "a comment has no closing brace"
    yield from _finished(game, depth)


def _starts_movetext(text: str, has_tags: bool) -> bool:
    """Whether a line is more than a heading above a game, or a remark among its tags."""
    if has_tags:
        return bool(_ANY_CASE.search(text) or _RESULT.search(text) or re.match(r"[(]|\d+\s*\.|0-0", text))
    return bool(_FIRST_MOVE.match(text) or _ANY_CASE.match(text))


def _finished(game: GameText, depth: int) -> Iterator[GameText]:
    if depth > 0:
        game.error = game.error or "a variation has no closing parenthesis"
    if game.tags or game.lines:
        yield game
