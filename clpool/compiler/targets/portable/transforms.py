"""Device functions for Winograd's transforms, which go before and after a batch of GEMMs."""

from dataclasses import replace

from clpool.compiler import winograd
from clpool.compiler.function import DeviceFunction, LaunchContext
from clpool.compiler.ops import Buffer, FusedOp, Geometry, WinogradBetween, WinogradInput, WinogradOutput, ceil_div
from clpool.compiler.plan import DeviceCaps, Work
from clpool.compiler.symbols import variable
from clpool.network.windows import Window

_HEADERS = "winograd.cl", "portable/patch.cl"
_SAME_SIZE = Window((3, 3), before=(1, 1), after=(1, 1))
_MOST_MAP_BYTES = 24 << 10  # more would leave room for too few work-groups


def merge(ops: list[FusedOp], caps: DeviceCaps) -> list[FusedOp]:
    """Join each output transform to an input transform of its result, which then need not go through memory."""
    writers = {buffer: op for op in ops for buffer in op.writes()}
    merged = dict(zip(ops, ops, strict=True))
    handed: set[Buffer] = set()
    for op in ops:
        if isinstance(op.anchor, WinogradInput) and (before := writers.get(source := op.reads()[0])):
            between = _between(merged[before], op.anchor, source)
            if between and _shares(between, caps):
                merged[before] = replace(before, label="winograd out and in", anchor=between)
                del merged[op]
                handed.add(source)
    unread = handed.difference(*(op.reads() for op in merged.values()))
    return [replace(op, stores=[store for store in op.stores if store.buffer not in unread]) for op in merged.values()]


def transform(op: FusedOp, context: LaunchContext, caps: DeviceCaps, threads: int) -> DeviceFunction:
    anchor, chunks = op.anchor, ceil_div(op.n, 2)
    assert isinstance(anchor, WinogradInput | WinogradOutput | WinogradBetween)
    patches, inward = winograd.patches(anchor.shape, anchor.side), isinstance(anchor, WinogradInput)
    if isinstance(anchor, WinogradBetween):
        share = context.choose(f"{op.label}, {op.m} x {op.n}", _shares(anchor, caps))
        work, template = Work(ceil_div(chunks, share), 1), "portable/winograd_between.cl"
        function = DeviceFunction(op, context, template, patches * share, work, 8 * op.m * share, _HEADERS)
        function.define(SHARE=share)
    else:
        template = "portable/winograd_in.cl" if inward else "portable/winograd_out.cl"
        function = DeviceFunction(op, context, template, threads, Work(patches * chunks, threads), 0, _HEADERS)
    function.reader("ELEMENT", anchor.element, "yx" if inward else ["e", "patch"], ("n", op.n), 2)
    suffix = "_5" if anchor.side == 5 else ""
    function.define(SIDE=anchor.side, FORWARD=f"WINOGRAD_FORWARD{suffix}", BACK=f"WINOGRAD_BACK{suffix}")
    function.define(CHUNKS=chunks, **winograd.patch_counts(anchor.shape, anchor.side))
    if not isinstance(anchor, WinogradOutput):
        function.define(TARGET=function.pointer(anchor.target).name, PITCH=anchor.target.pitch)
    if not inward:
        function.epilogue(2, kept=anchor.kept if isinstance(anchor, WinogradBetween) else None)
    return function


def _between(op: FusedOp, forward: WinogradInput, source: Buffer) -> WinogradBetween | None:
    """Both transforms as one, if `op` is an output transform that writes just the map which `forward` reads."""
    back, channel = op.anchor, variable("n", op.n)
    if not isinstance(back, WinogradOutput) or (back.shape, back.side) != (forward.shape, forward.side):
        return None
    store = next(store for store in op.stores if store.buffer is source)
    whole = winograd.patch_element(Geometry(source, 0, source.pitch, back.shape, _SAME_SIZE), channel, back.side)
    if forward.element is not whole or store.index != variable("m", op.m) * source.pitch + channel:
        return None
    return WinogradBetween(back.shape, back.side, back.element, store.value, forward.target)


def _shares(anchor: WinogradBetween, caps: DeviceCaps) -> list[int]:
    """The pairs of channels that a work-group can take, best first. With fewer than 4, it would waste cache lines."""
    patches, points = winograd.patches(anchor.shape, anchor.side), anchor.shape[0] * anchor.shape[1]
    room = min(_MOST_MAP_BYTES, caps.local_bytes // 2)
    most = min(min(256, caps.max_threads) // patches, room // (8 * points))
    return [share for share in (32, 16, 8, 4) if share <= most]
