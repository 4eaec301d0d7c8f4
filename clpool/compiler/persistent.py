"""Plans a persistent kernel: the order of its ops, what each waits for, and where its buffers lie.

Its tasks wait position by position, so ops of different layers run at once. Two buffers may therefore share memory
only if a position has the same bytes in both, and only if the second's writer follows all users of the first anyway.
"""

from collections.abc import Collection, Mapping, Sequence

from clpool.compiler.memory import ALIGNMENT, same_place
from clpool.compiler.ops import Buffer, FusedOp, round_up

Reads = Mapping[FusedOp, Sequence[Buffer]]


def _producers(ops: Sequence[FusedOp], reads: Reads) -> dict[FusedOp, list[FusedOp]]:
    writers = {buffer: op for op in ops for buffer in op.writes()}
    return {op: list(dict.fromkeys(writers[b] for b in reads[op] if b in writers)) for op in ops}


def interleave(ops: Sequence[FusedOp], reads: Reads) -> list[FusedOp]:
    """Each op midway between its earliest and latest place, so that a short branch fills the waits of a long one."""
    producers = _producers(ops, reads)
    earliest: dict[FusedOp, int] = {}
    for op in ops:
        earliest[op] = 1 + max((earliest[producer] for producer in producers[op]), default=0)
    latest = dict.fromkeys(ops, max(earliest.values()))
    for op in reversed(ops):
        for producer in producers[op]:
            latest[producer] = min(latest[producer], latest[op] - 1)
    return sorted(ops, key=lambda op: earliest[op] + latest[op])


class Dependencies:
    def __init__(self, ops: Sequence[FusedOp], reads: Reads) -> None:
        self._ops, self._reads = ops, reads
        self._ancestors: list[int] = []  # for each op, a bit for each op that ends before it starts
        self.waits: list[list[int]] = []
        """For each op, the earlier ones that it waits for. Those that they in turn wait for are left out."""
        numbers = {op: number for number, op in enumerate(ops)}
        for producers in _producers(ops, reads).values():
            implied = 0
            for producer in producers:
                implied |= self._ancestors[numbers[producer]]
            self.waits.append([numbers[op] for op in producers if not implied >> numbers[op] & 1])
            self._ancestors.append(implied | sum(1 << number for number in self.waits[-1]))

    def pack(self, inner: Collection[Buffer], positions: int) -> tuple[dict[Buffer, int], int]:
        """Offsets for the buffers that never leave the launch, and the bytes that they span."""
        users = dict.fromkeys(inner, 0)
        for number, op in enumerate(self._ops):
            for buffer in users.keys() & {*self._reads[op], *op.writes()}:
                users[buffer] |= 1 << number
        offsets: dict[Buffer, int] = {}
        latest: list[Buffer] = []  # the newest buffer at each offset
        span = 0
        for number, op in enumerate(self._ops):
            for new in (buffer for buffer in op.writes() if buffer in users):
                pending = {old: users[old] & ~self._ancestors[number] for old in latest if old.bytes == new.bytes}
                in_place = [old for old, bits in pending.items() if bits == 1 << number and same_place(op, old, new)]
                if free := in_place + [old for old, bits in pending.items() if not bits]:
                    offsets[new] = offsets[free[0]]
                    latest.remove(free[0])
                else:
                    offsets[new], span = span, span + round_up(new.bytes * positions, ALIGNMENT)
                latest.append(new)
        return offsets, span
