"""Reuses memory by lifetime: between the ops of one multi-layer kernel, and between launches."""

from collections.abc import Callable, Collection, Mapping, Sequence

from clpool.compiler.ops import Buffer, FusedOp, round_up
from clpool.compiler.symbols import loads

ALIGNMENT = 128


def pack_inner(
    ops: Sequence[FusedOp],
    reads: Mapping[FusedOp, Sequence[Buffer]],
    inner: Collection[Buffer],
    positions: int,
    overwritable: Callable[[FusedOp], Buffer | None],
) -> tuple[dict[Buffer, int], int]:
    """Offsets for the inner buffers of one work-group, and the bytes that they span.

    `overwritable` names the buffer, if any, that an op's anchor has finished reading before its first store.
    """
    last_reader = {buffer: op for op in ops for buffer in reads[op]}
    sizes = {buffer: round_up(buffer.bytes * positions, ALIGNMENT) for buffer in inner}
    # A buffer written in place of another joins it: `heads` names the first of each such line, which holds the place.
    life: dict[Buffer, list[int]] = {}
    heads: dict[Buffer, Buffer] = {}
    for time, op in enumerate(ops):
        # The oldest line is continued first: a tower's trunk then keeps one place, and its blocks look alike.
        ending = sorted((b for b in reads[op] if b in sizes and last_reader[b] is op), key=lambda b: life[heads[b]])
        for store in (buffer for buffer in op.writes() if buffer in sizes):
            donor = next((b for b in ending if same_place(op, b, store)), None)
            if donor is None and (source := overwritable(op)) in ending and not _read_by_stores(op, source):
                donor = source if source and sizes[store] <= sizes[heads[source]] < 2 * sizes[store] else None
            if donor:
                ending.remove(donor)
            heads[store] = heads[donor] if donor else store
            end = ops.index(last_reader[store]) if store in last_reader else time
            life.setdefault(heads[store], [time, end])[1] = end
    offsets: dict[Buffer, int] = {}
    for head in sorted(life, key=lambda buffer: (-sizes[buffer], life[buffer][0] - life[buffer][1])):
        start, end = life[head]
        taken = sorted((at, sizes[b]) for b, at in offsets.items() if life[b][0] <= end and start <= life[b][1])
        offset = 0
        for at, size in taken:
            if at < offset + sizes[head]:
                offset = max(offset, at + size)
        offsets[head] = offset
    span = max((at + sizes[buffer] for buffer, at in offsets.items()), default=0)
    return {buffer: offsets[head] for buffer, head in heads.items()}, span


def _read_by_stores(op: FusedOp, buffer: Buffer | None) -> bool:
    return any(load.args[0] is buffer for load in loads(*(store.value for store in op.stores)))


def same_place(op: FusedOp, old: Buffer, new: Buffer) -> bool:
    """Whether each element of `old` is read only by the work-item that writes that element of `new`."""
    if (old.dtype, old.rows, old.extent, old.pitch) != (new.dtype, new.rows, new.extent, new.pitch):
        return False
    if op.anchor and any(load.args[0] is old for load in loads(*op.anchor.values)):
        return False
    written = {store.index for store in op.stores if store.buffer is new}
    return written == {load.args[1] for load in loads(*(s.value for s in op.stores)) if load.args[0] is old}


class Slots:
    """The device buffers of one queue. Schedules share them, since a queue runs one batch at a time."""

    def __init__(self, fixed: Sequence[Buffer], max_batch: int) -> None:
        self.sizes = [buffer.bytes * max_batch for buffer in fixed]
        self._fixed = {buffer: slot for slot, buffer in enumerate(fixed)}

    def assign(self, launches: Sequence[Mapping[Buffer, int]]) -> dict[Buffer, int]:
        """A slot for each buffer, given the buffers of each launch and the bytes that they need."""
        last_use = {buffer: time for time, needs in enumerate(launches) for buffer in needs}
        slots, free = dict(self._fixed), list(range(len(self._fixed), len(self.sizes)))
        for time, needs in enumerate(launches):
            for buffer, size in needs.items():
                if buffer not in slots:
                    if not free:
                        free.append(len(self.sizes))
                        self.sizes.append(0)
                    slot = min(free, key=lambda s: (self.sizes[s] < size, abs(self.sizes[s] - size), s))
                    free.remove(slot)
                    slots[buffer], self.sizes[slot] = slot, max(self.sizes[slot], size)
            free += [slots[buffer] for buffer in needs if last_use[buffer] == time and buffer not in self._fixed]
        return slots
