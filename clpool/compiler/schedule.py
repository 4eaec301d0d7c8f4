"""Orders fused ops, and gathers them into launches."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from clpool.compiler.function import Chooser, DeviceFunction, DoesNotFit, LaunchContext
from clpool.compiler.memory import pack_inner
from clpool.compiler.ops import Buffer, FusedOp, round_up
from clpool.compiler.persistent import Dependencies, interleave
from clpool.compiler.plan import Work
from clpool.compiler.targets.base import LaunchStrategy, Target, flops_by_key, tuning_key
from clpool.network.graph import FLOAT

_MAX_ARGUMENTS = 48  # buffers in one launch; OpenCL promises 1,024 bytes of arguments
_FLOPS_TO_CUT = 4e9  # for one position, beside which two more launches cost nothing
_OPS_TO_CUT = 10
_TRUNK_REPEATS = 8
_MAX_PERSISTENT_OPS = 400  # their table must fit in the 64 KB of constant memory that OpenCL promises


@dataclass
class Kernel:
    """One launch's device functions. With `share` set, a work-group takes its own positions through them all."""

    functions: list[DeviceFunction]
    share: Work | None = None
    inner: Mapping[Buffer, int] = field(default_factory=dict)
    """The buffers that never leave the launch, with their offsets in bytes."""
    inner_bytes: int = 0
    workspace: Buffer | None = None
    """Holds the inner buffers, where local memory cannot."""
    waits: Sequence[Sequence[int]] = ()
    """In a persistent kernel, for each function, the earlier ones that it waits for."""

    @property
    def context(self) -> LaunchContext:
        return self.functions[0].context

    @property
    def counter_bytes(self) -> int:
        """See kernels/nvidia/persistent.cl."""
        return 4 * (32 + 2 * len(self.functions) * round_up(self.context.batch, 32)) if self.context.persistent else 0

    @property
    def work(self) -> tuple[Work, ...]:
        return (self.share,) if self.share else tuple(function.work for function in self.functions)

    def outer(self) -> list[Buffer]:
        """The buffers that are passed to the kernel."""
        used = dict.fromkeys(buffer for function in self.functions for buffer in function.operands)
        outer = [buffer for buffer in used if buffer.role != "constant" and buffer not in self.inner]
        return outer + ([self.workspace] if self.workspace else [])


def schedule(ops: Sequence[FusedOp], target: Target, limit: int, choose: Chooser) -> list[Kernel]:
    if target.quick:
        return [Kernel([target.function(op, LaunchContext(limit, target.caps.local_bytes, choose))]) for op in ops]
    ((weightiest, _),) = flops_by_key(ops).most_common(1)
    options = target.strategies(ops, limit)
    for strategy in dict.fromkeys([choose(f"launches round {weightiest}", options), *options]):
        reads = {op: op.reads() for op in target.fuse(ops, strategy, limit)}
        try:
            return [
                _kernel(run, reads, target, way, limit, choose) for run, way in _runs(reads, target, strategy, limit)
            ]
        except DoesNotFit:
            continue
    raise AssertionError("every target has a launch strategy that always fits")


def _runs(
    reads: Mapping[FusedOp, list[Buffer]], target: Target, strategy: LaunchStrategy, limit: int
) -> Iterator[tuple[list[FusedOp], LaunchStrategy]]:
    """Alternately, every op that can join a launch of the strategy now, and every other op that can run now."""
    waiting = list(reads)
    writers = {buffer: op for op in reads for buffer in op.writes()}
    last_reader = {buffer: op for op, buffers in reads.items() for buffer in buffers}
    done: set[FusedOp | None] = {None}
    multilayer, cuts = True, _before_cuts(waiting)
    while waiting:
        run: list[FusedOp] = []
        crossing: set[Buffer] = set()
        way = strategy if multilayer else strategy.rest
        most = _MAX_PERSISTENT_OPS if way and way.persistent else None
        only_rest = way is not None and not any(op.flops and target.joins(op, strategy, limit) for op in waiting)
        for op in waiting:
            # Once no layer is left to join, the small ops go with the rest, which saves their launch.
            joins = target.joins(op, strategy, limit) and not (only_rest and not multilayer)
            if joins == multilayer and all(writers.get(b) in done for b in reads[op]):
                if run and (
                    way is None or len(crossing) > _MAX_ARGUMENTS or len(run) == most or (most and run[-1] in cuts)
                ):
                    yield run, way or strategy
                    run, crossing = [], set()
                done.add(op)
                run.append(op)
                crossing.update(b for b in (*reads[op], *op.writes()) if b.role != "constant")
                ended = (b for b in reads[op] if last_reader[b] is op and writers.get(b) in run)
                crossing -= {b for b in ended if _may_be_inner(b, target)}
        if run:
            yield run, way or strategy
        waiting, multilayer = [op for op in waiting if op not in done], not multilayer


def _before_cuts(ops: Sequence[FusedOp]) -> list[FusedOp]:
    """The ops after which a large network's persistent kernel is cut, since a driver builds short programs much sooner.

    Its trunk runs from the first layer of a kind that repeats to the last. That is cut out if the heads have many ops.
    """
    kinds = [(tuning_key(op), len(op.stores)) for op in ops]
    repeats = Counter(kinds)
    trunk = [i for i, op in enumerate(ops) if op.flops and repeats[kinds[i]] >= _TRUNK_REPEATS]
    if not trunk or len(ops) - trunk[-1] <= _OPS_TO_CUT or sum(op.flops for op in ops) < _FLOPS_TO_CUT:
        return []
    return [*ops[: trunk[0]][-1:], ops[trunk[-1]]]


def _may_be_inner(buffer: Buffer, target: Target) -> bool:
    """No barrier separates a CPU's device functions, so there one address must not change its type."""
    return buffer.role == "temporary" and (not target.caps.is_cpu or buffer.dtype in (FLOAT, target.real))


def _kernel(
    run: list[FusedOp],
    reads: Mapping[FusedOp, list[Buffer]],
    target: Target,
    strategy: LaunchStrategy,
    limit: int,
    choose: Chooser,
) -> Kernel:
    local = target.caps.local_bytes
    if len(run) == 1:
        return Kernel([target.function(run[0], LaunchContext(limit, local, choose))])
    members = set(run)
    leaving = {buffer for op, buffers in reads.items() if op not in members for buffer in buffers}
    inner = [b for op in run for b in op.writes() if _may_be_inner(b, target) and b not in leaving]
    if strategy.persistent:
        run = interleave(run, reads)
        dependencies = Dependencies(run, reads)
        offsets, size = dependencies.pack(inner, limit)
        context = LaunchContext(limit, strategy.local_bytes, choose, strategy.threads, persistent=True)
        context = replace(context, occupancy=strategy.occupancy, together=strategy.together)
        functions = [target.function(op, context) for op in run]
        return Kernel(functions, None, offsets, size, _workspace(size) if inner else None, dependencies.waits)
    offsets, size = pack_inner(run, reads, inner, strategy.positions, target.overwritable)
    resident = size <= strategy.local_bytes
    if not resident and strategy.must_fit:
        raise DoesNotFit
    context = LaunchContext(
        strategy.positions, local - size * resident, choose, strategy.threads, True, offsets if resident else ()
    )
    share = Work(1, strategy.positions, cores=target.caps.compute_units if target.caps.is_cpu else 1)
    kernel = Kernel([target.function(op, context) for op in run], share, offsets, size)
    target.link(kernel.functions)
    if not resident:
        kernel.workspace = _workspace(size)
    return kernel


def _workspace(size: int) -> Buffer:
    return Buffer("temporary", FLOAT, 1, size // 4, size // 4)
