"""Who would own each point if the game ended now, as KataGo's input planes define it."""

from clpool.games.go.grid import Grid


def areas(grid: Grid, own: int, other: int, suicide: bool) -> tuple[int, int]:
    """Each side's stones and the empty regions that only they surround, with pass-alive territory taken as settled."""
    own_settled, own_surrounded = _claims(grid, own, other, suicide)
    other_settled, other_surrounded = _claims(grid, other, own, suicide)
    return (
        own_settled | (own | own_surrounded) & ~other_settled,
        other_settled | (other | other_surrounded) & ~own_settled,
    )


def without_seki(grid: Grid, area: int, stones: int, empty: int, neutral: int) -> int:
    """The parts of one side's area that touch no neutral point, and have none of its stones in atari."""
    return area & ~grid.flood(area & (in_atari(grid, stones, empty) | grid.around(neutral)), area)


def in_atari(grid: Grid, stones: int, empty: int) -> int:
    return sum(chain for chain in grid.components(stones) if (grid.around(chain) & empty).bit_count() == 1)


def _claims(grid: Grid, own: int, other: int, suicide: bool) -> tuple[int, int]:
    """The points that are `own`'s even if it always passes, and the empty regions that it surrounds.

    This is Benson's algorithm. A region is a connected set of points without a stone of `own`. It is vital to a chain
    if the chain touches all its empty points. A chain is pass-alive if it has two vital regions whose borders are all
    pass-alive too. Where suicide is legal the opponent can remove its own stones, so they count as empty points.
    """
    if not own:
        return 0, 0
    regions = list(grid.components(grid.points & ~own))
    surrounded = sum(region for region in regions if not region & other)
    untouched = grid.points & ~grid.around(own)
    fillable = grid.points if suicide else ~other
    chains = [(chain, ~grid.around(chain)) for chain in grid.components(own)]
    while True:
        eyes = [region & fillable for region in regions if not region & fillable & untouched]
        chains = [(chain, far) for chain, far in chains if sum(not eye & far for eye in eyes) >= 2]
        alive = sum(chain for chain, _ in chains)
        unsafe = grid.around(own & ~alive)
        if not any(region & unsafe for region in regions):
            break
        regions = [region for region in regions if not region & unsafe]
    # The opponent needs two points away from the border to make two eyes.
    settled = sum(region for region in regions if not region & other or (region & untouched).bit_count() <= 1)
    return alive | settled, surrounded
