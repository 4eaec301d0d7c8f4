"""What `clpool analyse` prints and draws. JSON is from the mover's side, and the rest from the first player's."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from clpool.cli.output import plain
from clpool.cli.paths import writing
from clpool.games import go
from clpool.games.analysis import Analysis
from clpool.games.evaluation import Evaluation, NetworkInfo
from clpool.games.go.leela_zero import LeelaZero
from clpool.games.go.rules import name_of
from clpool.games.mistakes import LEAST_LOSS, Mistake
from clpool.games.records import Game

_CHART_GAMES, _CHART_POSITIONS = 10, 10_000


def describe(analysis: Analysis, place: int) -> str:
    """For example "game 1 (the 2nd in the file; Tal (White) vs Botvinnik (Black))"."""
    suffix = "th" if place % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    title = f"; {plain(analysis.game.title)}" if analysis.game.title else ""
    return f"game {analysis.number} (the {place}{suffix} in the file{title})"


class JsonLines:
    def __init__(self, network: NetworkInfo) -> None:
        self._network = network

    def show(self, analysis: Analysis, file: str) -> None:
        game, lines = analysis.game, []
        shared = {"file": plain(file).plain, **_conditions(game.positions[0], self._network)}
        for ply, (position, evaluation) in enumerate(zip(game.positions, analysis.evaluations, strict=True)):
            line = {
                "game": analysis.number,
                "ply": ply,
                "turn": _turn(position),
                "move": game.moves[ply] if ply < len(game.moves) else None,
                "win": evaluation.win,
                "draw": evaluation.draw,
                "loss": evaluation.loss,
            }
            optional = {"lead": evaluation.lead, "moves_left": evaluation.moves_left}
            line |= {key: x for key, x in optional.items() if x is not None}
            lines.append({**line, **shared, "policy": evaluation.policy})
        print(msgspec.json.Encoder().encode_lines(lines).decode(), end="", flush=True)


class Table:
    """Its columns have fixed widths, so that rows can be printed as they come.

    Each file's name is printed above its games, unless it is `only_file`.
    """

    def __init__(
        self,
        network: NetworkInfo,
        top: int,
        find_mistakes: Callable[[Game[Any], list[Evaluation]], list[Mistake]],
        only_file: str | None,
    ) -> None:
        self._network, self._top, self._find_mistakes, self._file = network, top, find_mistakes, only_file
        self._in_list = False
        """Whether the last game was a lone position. Such games share one heading."""

    def show(self, analysis: Analysis, file: str) -> None:
        game, lines = analysis.game, []
        if file != self._file:
            lines += ["", f"File {plain(file)}"]
            self._file, self._in_list = file, False
        heading, *rows = self._rows(analysis)
        about = "; ".join(filter(None, [plain(game.title).plain, self._describe_conditions(game.positions[0])]))
        if game.moves:
            lines += ["", f"Game {analysis.number}: {about}".removesuffix(": "), heading, *rows]
            mistakes = [_mistake_row(game, mistake) for mistake in self._find_mistakes(game, analysis.evaluations)]
            lines += ["Mistakes", *(mistakes or [f"      none that loses {LEAST_LOSS:.0%} or more"])]
        else:
            lines += [] if self._in_list else ["", f"game  {heading}"]
            lines.append(f"{analysis.number:4}  {rows[0]}  {about}".rstrip())
        self._in_list = not game.moves
        print("\n".join(lines), flush=True)

    def _describe_conditions(self, position: Any) -> str:
        if not (used := _conditions(position, self._network)):
            return ""
        if used["komi"] is None:
            return "judged by area scoring and komi 7.5, as Leela Zero judges every game"
        return f"komi {used['komi']:g}, {used['rules']} rules"

    def _rows(self, analysis: Analysis) -> Iterator[str]:
        """The heading, and a row for each position."""
        game, evaluations = analysis.game, analysis.evaluations
        side, has_lead = _first_player(game.positions[0]), evaluations[0].lead is not None
        played = f" ply  to move  {'played':14}" if game.moves else "to move"
        yield f"{played}  {side.capitalize()}'s win rate  {'lead' if has_lead else 'draw':>6}  likeliest moves"
        for ply, (position, x, rate) in enumerate(zip(game.positions, evaluations, _win_rates(analysis), strict=True)):
            played = f"{_turn(position).capitalize():7}"
            if game.moves:
                moves = [f"{_name(position, move):8}{x.policy.get(move, 0):6.1%}" for move in game.moves[ply : ply + 1]]
                played = f"{ply:4}  {played}  {''.join(moves):14}"
            detail = f"{x.draw:.1%}" if x.lead is None else f"{x.lead if _turn(position) == side else -x.lead:+.1f}"
            likeliest = [
                f"{_name(position, move)} {p:.1%}" for move, p in itertools.islice(x.policy.items(), self._top)
            ]
            yield f"{played}  {rate:16.1%}  {detail:>6}  {', '.join(likeliest) or '(no legal move)'}"


def _conditions(position: Any, network: NetworkInfo) -> dict[str, Any]:
    """The komi and the rules that a Go network was given. Leela Zero's have no inputs for them."""
    if not isinstance(position, go.Position):
        return {}
    if LeelaZero.fits(network):
        return {"komi": None, "rules": None}
    return {"komi": position.komi, "rules": name_of(position.rules)}


def _mistake_row(game: Game[Any], mistake: Mistake) -> str:
    position = game.positions[mistake.ply]
    played, better = _name(position, game.moves[mistake.ply]), _name(position, mistake.better)
    return f"{mistake.ply:4}  {_turn(position).capitalize():7}  {played:8}loses {mistake.loss:.1%} against {better}"


class Chart:
    """A line for each of the first games. A file of lone positions gets a dot for each."""

    def __init__(self) -> None:
        self.lines: dict[int, list[float]] = {}
        self._side, self._games, self._has_moves = "", 0, False

    def add(self, analysis: Analysis) -> None:
        self._side, self._games = _first_player(analysis.game.positions[0]), self._games + 1
        if analysis.game.moves and not self._has_moves:
            self.lines, self._has_moves = {}, True
        if len(self.lines) < (_CHART_GAMES if self._has_moves else _CHART_POSITIONS):
            self.lines[analysis.number] = _win_rates(analysis)

    def draw(self, path: Path, title: str) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        figure = Figure(figsize=(10, 4), layout="constrained")
        part = f": {len(self.lines):,} of {self._games:,} games" if len(self.lines) < self._games else ""
        figure.suptitle(f"{plain(title)}{part}", parse_math=False)
        axes = figure.subplots()
        if self._has_moves:
            for number, rates in self.lines.items():
                axes.plot(rates, label=f"game {number}")
            figure.legend(loc="outside right upper")
        else:
            axes.plot(list(self.lines), [rate for (rate,) in self.lines.values()], ".")
        axes.set(xlabel="ply" if self._has_moves else "game", ylabel=f"{self._side.capitalize()}'s win rate")
        axes.set_ylim(-0.02, 1.02)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        with writing(path):
            figure.savefig(path, dpi=120)


def _win_rates(analysis: Analysis) -> list[float]:
    """The first player's, with a draw as half a win."""
    return [
        (x.win if _turn(position) == _first_player(position) else x.loss) + x.draw / 2
        for position, x in zip(analysis.game.positions, analysis.evaluations, strict=True)
    ]


# A position is a go.Position or a python-chess board.


def _first_player(position: Any) -> str:
    return "black" if isinstance(position, go.Position) else "white"


def _turn(position: Any) -> str:
    return position.turn if isinstance(position, go.Position) else "white" if position.turn else "black"


def _name(position: Any, move: str) -> str:
    return move if isinstance(position, go.Position) else str(position.san(position.parse_uci(move)))
