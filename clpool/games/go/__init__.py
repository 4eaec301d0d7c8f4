"""Go positions for KataGo's and Leela Zero's networks."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, overload

from clpool.games.evaluation import AnyPool, Arrays, Evaluation, NetworkInfo, as_list, round_trip, wrong_network
from clpool.games.go.katago import KataGo
from clpool.games.go.leela_zero import LeelaZero
from clpool.games.go.position import Position
from clpool.games.go.rules import Rules
from clpool.games.go.sgf import read_sgf
from clpool.games.records import Game, Source, ending_in_error, opened
from clpool.network.graph import Array

__all__ = ["Position", "Rules", "decode", "encode", "evaluate", "read_games"]


def evaluate(
    pool: AnyPool, positions: Position | Sequence[Position], *, network: str | None = None, **options: Any
) -> Any:
    """Return an Evaluation for a position, or a list of them for a list. Await the call if the pool is async.

    `options`, such as `timeout` and `symmetry`, go to `pool.forward`.
    """
    encoder = partial(encode, positions=positions)
    return round_trip(pool, network, encoder, lambda net, result: decode(net, positions, result), options)


def encode(network: NetworkInfo, positions: Position | Sequence[Position]) -> dict[str, Array]:
    """Return the network's inputs, by name, for a position or a list. A single position gets no batch axis."""
    inputs = _encoding_of(network).encode(as_list(positions, Position, "go.Position"))
    return {name: array[0] for name, array in inputs.items()} if isinstance(positions, Position) else inputs


@overload
def decode(network: NetworkInfo, positions: Position, result: Arrays) -> Evaluation: ...
@overload
def decode(network: NetworkInfo, positions: Sequence[Position], result: Arrays) -> list[Evaluation]: ...
def decode(
    network: NetworkInfo, positions: Position | Sequence[Position], result: Arrays
) -> Evaluation | list[Evaluation]:
    """Turn the network's outputs for these positions into Evaluations."""
    evaluations = _encoding_of(network).decode(as_list(positions, Position, "go.Position"), result)
    return evaluations[0] if isinstance(positions, Position) else evaluations


def read_games(
    source: Source, *, rules: str | Rules | None = None, komi: float | None = None
) -> Iterator[Game[Position]]:
    """Yield each Game of an SGF file, given as a path or a binary file. `rules` and `komi` replace the file's.

    The text can be in the character sets of `chess.read_games`, in Shift JIS, GBK, Big5 or EUC-KR, or in the one that
    `CA` names. Where a game names none, a short name in its title can be misspelt. Set-up stones, handicaps, boards
    that are not square, and the Nihon Ki-in's and Sina's records are read. After a syntax error, reading goes on at the
    next game. A komi may be written in these ways:

    - `KM[3.75]` is in Chinese stones, and means 7.5.
    - `KM[650]` and `KM[375]` are in hundredths, and mean 6.5 and 7.5.
    - `KO[6.5]` or `KO[黒6目半]` is used if there is no `KM`.
    - From the Fox server, `KM[50]` means 0.5, or 1 under Chinese rules. `KM[0]` with no handicap means the usual komi,
      unless the result is a whole number of points.
    """
    Position(rules=rules or Rules(), komi=komi)  # a bad argument is the caller's error, and not each game's
    with opened(source) as file:
        yield from ending_in_error(read_sgf(file, rules, komi))


def fits(network: NetworkInfo) -> bool:
    """Whether the network has the inputs and outputs of KataGo or Leela Zero."""
    return KataGo.fits(network) or LeelaZero.fits(network)


def _encoding_of(network: NetworkInfo) -> KataGo | LeelaZero:
    if KataGo.fits(network):
        return KataGo(network)
    if LeelaZero.fits(network):
        return LeelaZero(network)
    raise wrong_network(network, "a Go network with KataGo's or Leela Zero's inputs and outputs")
