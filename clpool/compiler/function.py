"""One fused op as an OpenCL C function: a template from kernels/, and the macros that fit it to the op.

Every function has one calling convention. It gets its buffers, local `scratch`, a count of positions `rows`, and
`group` of `groups`: this work-group's share of the work. So a function runs as well spread over a whole launch
as inside a multi-layer kernel, where each work-group takes a few positions through many ops by itself.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Protocol, TypeVar

from clpool.compiler.emit import Emitter, Pointer, c_type, scaled
from clpool.compiler.ops import HALF, LANES, Buffer, FusedOp, Reduction, Store, ceil_div, round_up
from clpool.compiler.plan import Work
from clpool.compiler.symbols import Index, Node, loads, variable
from clpool.network.graph import FLOAT

T = TypeVar("T")
_MAX_PRELOADS = 2


class Chooser(Protocol):
    def __call__(self, tuning_key: str, candidates: Sequence[T], /) -> T:
        """The tuned candidate if there is one, and otherwise the first."""


class DoesNotFit(Exception):
    """A launch strategy needs more local memory than there is."""


@dataclass(frozen=True)
class LaunchContext:
    """Where a device function will run."""

    batch: int
    """The most positions that it will be given."""
    scratch: int
    """The bytes of local memory that it may use."""
    choose: Chooser
    threads: int | None = None
    """The work-group size, where it shares a launch with other functions."""
    multilayer: bool = False
    """Whether one work-group does all of it."""
    resident: Collection[Buffer] = ()
    """The buffers that are in local memory."""
    persistent: bool = False
    occupancy: int = 1
    together: int = 1
    """These three are as in the launch's strategy."""


@cache
def kernel_text(name: str) -> str:
    """A file from kernels/, with what it includes, and less its comment lines."""
    text = files("clpool.kernels").joinpath(name).read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"\n', lambda found: kernel_text(found[1]), re.sub(r"(?m)^\s*//.*\n", "", text))


@dataclass(eq=False)
class DeviceFunction:
    op: FusedOp
    context: LaunchContext
    template: str
    threads: int
    work: Work
    scratch: int = 0
    headers: tuple[str, ...] = ()
    header_macros: Mapping[str, int] = field(default_factory=dict)
    """Defined for the whole program, before its headers."""
    saving: float = 1
    """How many times fewer products it does than the direct method."""
    occupancy: int = 1
    """How many of its work-groups a compute unit should have registers for."""
    preloads: int = 0
    """How many vectors the epilogue loads ahead for each that it stores."""
    operands: list[Buffer] = field(default_factory=list)
    _macros: dict[str, str] = field(default_factory=dict)
    _kept: dict[Buffer, Pointer] = field(default_factory=dict)
    _tail: list[str] = field(default_factory=list)

    def define(self, **values: int | str) -> None:
        self._macros.update({name: str(int(v) if isinstance(v, bool) else v) for name, v in values.items()})

    def pointer(self, buffer: Buffer) -> Pointer:
        return self._kept.get(buffer) or self.parameter(buffer)

    def parameter(self, buffer: Buffer) -> Pointer:
        if buffer not in self.operands:
            self.operands.append(buffer)
        return Pointer(f"b{self.operands.index(buffer)}", "local" if buffer in self.context.resident else "global")

    def reader(
        self,
        name: str,
        value: Node | Sequence[Node],
        variables: Sequence[str],
        lane: tuple[str, int],
        width: int,
        fill: str = "0.0f",
    ) -> None:
        """Define NAME(target, position, variables..., j): chunk j of the lane variable, `fill` past its extent.

        For several values, the target is an array.
        """
        emitter = Emitter(self.pointer, *lane, width)
        targets = {"target": value} if isinstance(value, Node) else {f"target[{i}]": v for i, v in enumerate(value)}
        reads = [f"{t} = {emitter.masked(emitter.vector(emitter.spread.value(v)), fill)};" for t, v in targets.items()]
        self._hook(name, ["target"], ["p", *variables, "j"], [*emitter.lines, *reads])

    def halves_reader(
        self, name: str, value: Node, variables: Sequence[str], lane: tuple[str, int], width: int
    ) -> float | None:
        """As `reader`, but NAME gives the halves as they are stored, so that nothing waits for the load.

        Returns their scale. If the value is not stored so, it returns None and defines nothing.
        """
        emitter = Emitter(self.pointer, *lane, width)
        if (found := emitter.halves(emitter.spread.value(value))) is None:
            return None
        self._hook(name, ["target"], ["p", *variables, "j"], [*emitter.lines, f"target = {found[0]};"])
        return found[1]

    def epilogue(self, width: int, scale: float = 1, preload: str | None = None, kept: Node | None = None) -> None:
        """Define EPILOGUE(result, position, g, m, j), which does the op's stores for chunk j of `n`.

        `scale` is that of an operand which the template reads without a reader. With `preload`, the name of
        a function that widens a vector of halves, PRELOAD(target, position, g, m, j) loads PRELOADS such vectors from
        global memory, and EPILOGUE finds them in `preloaded`. The value `kept` goes to the variable of that name.
        """
        op = self.op
        emitter = Emitter(self.pointer, "n", op.n, width)
        spread = [emitter.spread.value(store.value) for store in op.stores]
        if preload:
            self._preload(emitter, [*spread, emitter.spread.value(kept)] if kept else spread, preload)
        values = [emitter.vector(value) for value in spread]
        if kept:
            code = emitter.masked(emitter.vector(emitter.spread.value(kept)), "0.0f")
            emitter.lines.append(f"kept = {code};")
        for store, value in zip(op.stores, values, strict=True):  # after all loads, so a store may be in place
            first = _vector_start(emitter, op, store)
            if first is None:
                emitter.store_lanes(store.buffer, emitter.spread.index(store.index), value)
            else:
                emitter.store_vector(store.buffer, first, emitter.masked(value, "0.0f"))
            self._clear_padding(store.buffer, width if first and op.n % width else 1)
        dtype = op.anchor.term.dtype if isinstance(op.anchor, Reduction) else FLOAT
        lines = [f"const {c_type(dtype, width)} _result = {scaled('(result)', scale)};", *emitter.lines]
        self._hook("EPILOGUE", ["result"], ["p", "g", "m", "j"], lines)
        self.define(ROWS=op.m, GROUPS=op.groups, CHUNKS=ceil_div(op.n, width))

    def _preload(self, epilogue: Emitter, values: Sequence[Node], widen: str) -> None:
        emitter, count = Emitter(self.pointer, "n", self.op.n, epilogue.width), 0
        for load in loads(*values):
            buffer, index = load.args
            far = buffer.role == "temporary" and buffer.dtype == HALF and buffer not in self.context.resident
            if far and count < _MAX_PRELOADS and "result" not in index.free and (first := emitter.start(buffer, index)):
                emitter.lines.append(f"target[{count}] = *(global const uint4 *)({emitter.address(buffer, first)});")
                epilogue.provide(load, scaled(f"{widen}(preloaded[{count}])", buffer.scale))
                count += 1
        self._hook("PRELOAD", ["target"], ["p", "g", "m", "j"], emitter.lines)
        self.preloads = count
        self.define(PRELOADS=count)

    def keep_constants(self, at: str, room: int, columns: int | None = None) -> int:
        """Have readers and EPILOGUE find small constants in scratch, and define KEEP_CONSTANTS, which copies them.

        Of a constant with an element for each column, only `columns` are kept, from the template's `first_column`.
        Returns the bytes that are used.
        """
        op, copies, used = self.op, [], 0
        found = list(loads(*(store.value for store in op.stores), *(op.anchor.values if op.anchor else ())))
        for buffer in dict.fromkeys(load.args[0] for load in found if load.args[0].role == "constant"):
            by_column = all(load.args[1] == variable("n", op.n) for load in found if load.args[0] is buffer)
            count = columns if columns and by_column and columns < buffer.size else buffer.size
            if used + (size := round_up(count * buffer.dtype.itemsize, 32)) > room:
                continue
            first, length = "0", str(size)
            if count < buffer.size:
                first, length = "first_column", f"min({size}u, {buffer.bytes} - first_column * {buffer.dtype.itemsize})"
            copies.append(f"KEEP({at} + {used}, {self.parameter(buffer).name} + {first}, {length})")
            kept = f"(({pointer_type(buffer, 'local', False)})(scratch + {at} + {used}) - (int){first})"
            self._kept[buffer], used = Pointer(kept, "local"), used + size
        self.define(KEEP_CONSTANTS=" ".join(copies))
        return used

    def text(self, name: str) -> str:
        parameters = []
        for buffer in self.operands:
            pointer = self.parameter(buffer)
            parameters.append(f"{pointer_type(buffer, pointer.space, buffer in self.op.writes())}{pointer.name}")
            parameters += [f"const int {pointer.name}_bytes"] * buffer.typed_at_run_time
        parameters += ["local char *scratch", "const int rows", "const int group", "const int groups"]
        lines = [f"#define {macro} {value}" for macro, value in self._macros.items()]
        lines += [f"#define PERSISTENT {self.context.persistent:d}", f"#define MULTILAYER {self.context.multilayer:d}"]
        if self.context.persistent:
            work = {"TASK_UNITS": self.work.units, "TASK_SIZE": self.work.per_group, "TASK_TIMES": self.work.times}
            lines += [f"#define {macro} {value}" for macro, value in work.items()]
        body = kernel_text(self.template)
        start = "ENTER_FUNCTION;" if "AWAIT_INPUTS" in body else "ENTER_FUNCTION; AWAIT_INPUTS; DRAW_NEXT_TASK;"
        lines += [f"INLINE void {name}({', '.join(parameters)}) {{", start, body, *self._tail, "LEAVE_FUNCTION;", "}"]
        text = "\n".join(lines)
        return text + "".join(f"\n#undef {macro}" for macro in dict.fromkeys(re.findall(r"#define (\w+)", text)))

    def _hook(self, name: str, first: list[str], variables: list[str], lines: list[str]) -> None:
        arguments = [f"at_{v}" for v in variables]
        given = ", ".join(f"_{v} = ({argument})" for v, argument in zip(variables, arguments, strict=True))
        body = " \\\n    ".join([f"do {{ const int {given};", *lines, "} while (0)"])
        self._macros[f"{name}({', '.join(first + arguments)})"] = body

    def _clear_padding(self, buffer: Buffer, written: int) -> None:
        start, end = round_up(buffer.extent, written), round_up(buffer.extent, LANES)
        if buffer.padded and start < end:
            count = end - start
            at = f"{self.pointer(buffer).name} + i / {count} * {buffer.pitch} + {start} + i % {count}"
            self._tail.append(
                f"FOR_OWN_SHARE(i, {buffer.rows * count}) "
                + (f"vstore_half(0.0f, 0, {at});" if buffer.dtype == HALF else f"*({at}) = 0;")
            )


def pointer_type(buffer: Buffer, space: str, written: bool) -> str:
    return f"{space} {'' if written else 'const '}{'uchar' if buffer.typed_at_run_time else c_type(buffer.dtype)} *"


def widest_store(op: FusedOp, limit: int) -> int:
    """The widest vector, up to `limit`, that one of the op's stores can write."""
    for width in (16, 8, 4, 2):
        if width <= limit and width < 2 * op.n:
            emitter = Emitter(lambda _: Pointer("", ""), "n", op.n, width)
            if any(_vector_start(emitter, op, store) for store in op.stores):
                return width
    return 1


def is_stored_as_halves(value: Node, lane: tuple[str, int], width: int) -> bool:
    """Whether `halves_reader` can read it."""
    emitter = Emitter(lambda _: Pointer("", ""), *lane, width)
    return emitter.halves(emitter.spread.value(value)) is not None


def _vector_start(emitter: Emitter, op: FusedOp, store: Store) -> Index | None:
    """Where a store can write whole vectors. Lanes past the extent must then fall on the row's own padding."""
    buffer = store.buffer
    row = store.index - variable("n", op.n)
    spare = buffer.extent == op.n and row.alignment % buffer.pitch == 0
    if emitter.width == 1 or (op.n % emitter.width and not spare):
        return None
    return emitter.start(buffer, emitter.spread.index(store.index))
