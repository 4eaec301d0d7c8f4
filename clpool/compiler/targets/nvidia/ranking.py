"""The ways to spread one layer over the device, in the order of their cost."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from clpool.compiler.ops import ceil_div, round_up
from clpool.compiler.targets.nvidia import costs, padded, split_k, tiles, winograd
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.padded import PaddedTile
from clpool.compiler.targets.nvidia.split_k import SplitTile
from clpool.compiler.targets.nvidia.tiles import Layer, Tile
from clpool.compiler.targets.nvidia.winograd import WinogradTile

AnyTile = Tile | PaddedTile | WinogradTile | SplitTile
_LONGEST_PERSISTENT_EPILOGUE = 3000  # instructions
_FEW_SUMS = 64  # with which a tile is kept whatever its epilogue, so that every layer has one


class Limits(NamedTuple):
    """What a layer's tile must fit in."""

    scratch: int
    threads: int | None = None
    """Set where it shares a persistent kernel with other ops, like the two below."""
    occupancy: int = 1
    together: int = 1

    def leaves_room(self, batch: int) -> bool:
        """Whether a second batch can run alongside. For a single position, only its own latency counts."""
        return batch > 1 and (self.threads is None or self.together < self.occupancy)


class Candidate(NamedTuple):
    cycles: float
    tile: AnyTile
    occupancy: int
    scratch: int

    def __str__(self) -> str:
        return f"{self.tile}, {self.occupancy} to a multiprocessor" if self.occupancy > 1 else str(self.tile)


@lru_cache(4096)
def candidates(layer: Layer, batch: int, card: Card, limits: Limits, allow_winograd: bool) -> list[Candidate]:
    """Best first."""
    found, persistent = [], limits.threads is not None
    for occupancy in [limits.occupancy] if persistent else (1, 2):
        own = limits if persistent else Limits(limits.scratch // occupancy, None, occupancy, occupancy)
        for tile, task, count in _tasks(layer, batch, card, own, allow_winograd):
            time = costs.spread(task, count, batch, card, own.together, persistent)
            found.append(Candidate(time.expected(own.leaves_room(batch)), tile, occupancy, own.scratch))
    return sorted(found, key=lambda candidate: candidate.cycles)


def _tasks(
    layer: Layer, batch: int, card: Card, limits: Limits, allow_winograd: bool
) -> Iterator[tuple[AnyTile, costs.Task, int]]:
    """Each tile that fits, with its cost and its count."""
    rows, (room, threads, occupancy, _) = layer.m * batch, limits

    def is_short(sums: int) -> bool:
        """An epilogue is unrolled over the sums. With several long ones, a kernel spills and takes 20 s to build."""
        return not threads or sums <= _FEW_SUMS or sums * layer.instructions <= _LONGEST_PERSISTENT_EPILOGUE

    for tile in tiles.fitting_tiles(card, threads, occupancy):
        holds_pairs = tile.warps_n == 1 and tile.n % 64 == 0
        if tile.n >= 2 * round_up(layer.n, 32) or not is_short(tile.sums) or (layer.gated and not holds_pairs):
            continue
        if options := tiles.pipelines(layer, tile, room, card.wgmma):
            count = ceil_div(rows, tile.m) * ceil_div(layer.n, tile.n)
            yield tile, tiles.task(layer, tile, options[0], rows, card), count
        way = padded.padded(layer, tile) if card.wgmma else None
        if way and (options := padded.pipelines(layer, way, room)):
            yield way, way.task(layer, options[0], card), way.work(layer).groups(batch)
    if layer.gated:
        return
    for split in split_k.fitting_tiles(layer, batch, card.compute_units, room, threads, occupancy):
        yield split, split.task(layer, rows, card), split.work(layer).groups(batch)
    for pairs in winograd.fitting_tiles(layer, room, threads, occupancy, card.wgmma) if allow_winograd else ():
        if is_short(pairs.sums):
            yield pairs, pairs.task(layer, card), pairs.work(layer).groups(batch)
