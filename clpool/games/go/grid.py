"""Sets of points on a Go board, as integers with a bit for each point.

Point (row, column), counted from the top left, is bit `row * (width + 1) + column`. The spare bit after each row keeps
a shift from wrapping round to the next.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from clpool.network.graph import Array

COLUMNS = "ABCDEFGHJKLMNOPQRSTUVWXYZ"
"""GTP's letters, which limit a board to 25 lines."""
PASS = 0


def each(points: int) -> Iterator[int]:
    while points:
        yield (point := points & -points)
        points ^= point


class Grid:
    """The geometry of one size of board. Get it from `grid_of`."""

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width, self._stride = height, width, width + 1
        self.names = {self.point(y, x): f"{COLUMNS[x]}{height - y}" for y in range(height) for x in range(width)}
        """Each point's name in GTP, row by row."""
        self.named = {name: point for point, name in self.names.items()}
        self.points = sum(self.names)

    def __reduce__(self) -> tuple[object, ...]:
        return grid_of, (self.height, self.width)

    def point(self, row: int, column: int) -> int:
        return 1 << row * self._stride + column

    def around(self, points: int) -> int:
        """Every point that is next to one of `points`."""
        return (points << 1 | points >> 1 | points << self._stride | points >> self._stride) & self.points

    def flood(self, seeds: int, within: int) -> int:
        """The points of `within` that are connected to `seeds`, which are among them."""
        stride = self._stride
        while (grown := (seeds | seeds << 1 | seeds >> 1 | seeds << stride | seeds >> stride) & within) != seeds:
            seeds = grown
        return seeds

    def components(self, within: int, seeds: int = -1) -> Iterator[int]:
        """The connected parts of `within`, or only those that contain one of `seeds`. Those of stones are chains."""
        seeds &= within
        while seeds:
            yield (component := self.flood(seeds & -seeds, within))
            seeds &= ~component

    def place(self, own: int, other: int, point: int) -> tuple[int, int, int]:
        """The mover's and the opponent's stones after a move, and the point that the simple ko rule then forbids.

        After a suicide, `point` is not among the mover's stones.
        """
        own |= point
        neighbours, empty = self.around(point), self.points & ~(own | other)
        breathing = self.around(empty)
        captured = 0
        for chain in self.components(other, neighbours & ~breathing):
            if not chain & breathing:
                captured |= chain
        if captured:
            is_ko = captured.bit_count() == 1 and not neighbours & ~other
            return own, other & ~captured, captured if is_ko else 0
        if not neighbours & empty and not (chain := self.flood(point, own)) & breathing:
            own &= ~chain
        return own, other, 0

    def planes(self, sets: Sequence[int]) -> Array:
        """uint8 (len(sets), height, width)."""
        bits = self.height * self._stride
        size = (bits + 7) // 8
        packed = np.frombuffer(b"".join([points.to_bytes(size, "little") for points in sets]), np.uint8)
        unpacked = np.unpackbits(packed.reshape(-1, size), axis=1, count=bits, bitorder="little")
        return unpacked.reshape(-1, self.height, self._stride)[:, :, : self.width]


@cache
def grid_of(height: int, width: int) -> Grid:
    return Grid(height, width)
