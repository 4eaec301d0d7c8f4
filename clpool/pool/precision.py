"""Decides when a precision does not suit a network's real inputs. No I/O: it is told the time.

The evidence is kept by connection, so that one client cannot move the others to fp32. The callers in the pool's own
process count as one connection.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

from clpool.network.accuracy import Precision
from clpool.pool.health import Demotion

FEWEST_OVERFLOWS = 16
RECENT_SECONDS = 30.0

_REMEMBERED_REQUESTS = 256  # of each connection; its older requests count for less and less
_REMEMBERED_FLOWS = 1024


@dataclass(slots=True)
class _Tally:
    good: float = 0.0
    overflowed: float = 0.0
    seen: float = 0.0


class PrecisionPolicy:
    """For one version of a network, on all devices. A spell in fp32 first lasts `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.demotion = Demotion()
        self.distrusted: dict[tuple[Hashable, Precision], Demotion] = {}
        """For a spell, a connection's results in a precision are not delivered, and run again in the next one up."""
        self._seconds = seconds
        self._tallies: dict[Hashable, _Tally] = {}
        self._failed_audits: set[Hashable] = set()
        self._miscomputed: set[Hashable] = set()
        self._moved_by_one = False

    def count(self, flow: Hashable, good: int, overflowed: int, now: float) -> bool:
        """So many requests of a connection have run. Returns whether this ends the spell in fp32.

        It does for the first spell only, if one connection caused that while it had the network to itself.
        """
        ends = False
        if (tally := self._tallies.get(flow)) is None:
            if len(self._tallies) >= _REMEMBERED_FLOWS:
                del self._tallies[next(iter(self._tallies))]
            tally = self._tallies[flow] = _Tally()
            if ends := self._moved_by_one and now < self.demotion.until:
                self.demotion.until = now
        tally.good += good
        tally.overflowed += overflowed
        tally.seen = now
        if tally.good + tally.overflowed > _REMEMBERED_REQUESTS:
            tally.good /= 2
            tally.overflowed /= 2
        return ends

    def review(self, now: float) -> bool:
        """Move to fp32 if most requests overflow, and on most connections. Returns whether it did."""
        recent = self._recent(now)
        good, overflowed = sum(x.good for x in recent.values()), sum(x.overflowed for x in recent.values())
        flows = sum(tally.overflowed > tally.good for tally in recent.values())
        mostly = overflowed >= FEWEST_OVERFLOWS and overflowed > good and 2 * flows > len(recent)
        return mostly and self._move(now)

    def audit_failed(self, flow: Hashable, now: float) -> bool:
        """A sound device was inaccurate in fp16 for a position of this connection. Returns whether that moves it.

        Such an error is not seen in time to run the position again, so one is enough. The connection is distrusted
        in any case, since a move takes time, and may fail or end early. One among several moves nobody else.
        """
        self._failed_audits.add(flow)
        self.distrust(flow, "fp16", now)
        return not self._one_of_several(self._failed_audits, now) and self._move(now)

    def miscomputed(self, flow: Hashable, now: float) -> bool:
        """Kernels in fp32 gave this connection a wrong result. Returns whether they must stop serving the others too.

        They go on while it is the only one among several, since one client may have sought out their weakness.
        """
        self._miscomputed.add(flow)
        return not self._one_of_several(self._miscomputed, now)

    def distrust(self, flow: Hashable, precision: Precision, now: float) -> None:
        if not self.trusts(flow, precision, now):
            return
        spell = self.distrusted.pop((flow, precision), None) or Demotion()
        if len(self.distrusted) >= _REMEMBERED_FLOWS:
            del self.distrusted[next(iter(self.distrusted))]
        spell.begin(now, self._seconds)
        self.distrusted[flow, precision] = spell

    def trusts(self, flow: Hashable, precision: Precision, now: float) -> bool:
        return (spell := self.distrusted.get((flow, precision))) is None or now >= spell.until

    def _one_of_several(self, flows: Collection[Hashable], now: float) -> bool:
        return len(flows) == 1 and bool(self._recent(now).keys() - flows)

    def _recent(self, now: float) -> dict[Hashable, _Tally]:
        return {flow: tally for flow, tally in self._tallies.items() if now - tally.seen < RECENT_SECONDS}

    def _move(self, now: float) -> bool:
        if now < self.demotion.until:
            return False
        self._tallies = {flow: _Tally(seen=tally.seen) for flow, tally in self._recent(now).items()}
        self._moved_by_one = not self.demotion.count and len(self._tallies) == 1
        self._failed_audits.clear()
        self.demotion.begin(now, self._seconds)
        return True
