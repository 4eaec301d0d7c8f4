"""Writes the kernel for one launch. No name or weight from a network's file appears in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clpool.compiler.function import DeviceFunction, kernel_text, pointer_type
from clpool.compiler.loops import Call, roll
from clpool.compiler.ops import Buffer
from clpool.compiler.plan import WEIGHT_ALIGNMENT
from clpool.compiler.schedule import Kernel

_MAX_BASES = 16


@dataclass(frozen=True)
class Constants:
    """A kernel finds its constants from arguments, its bases, so that layers of one shape share it."""

    bases: list[int]
    places: dict[Buffer, tuple[int, int]]
    """For each constant, which base it follows and by how many bytes."""

    def offsets(self, function: DeviceFunction) -> tuple[int, ...]:
        return tuple(self.places[buffer][1] for buffer in _constants(function))


def locate(kernel: Kernel, offsets: Mapping[Buffer, int]) -> Constants:
    starts = {buffer: offsets[buffer] for function in kernel.functions for buffer in _constants(function)}
    # A lone layer has a base for each, since weights that are packed anew for a later schedule lie far from their bias.
    if len(kernel.functions) == 1 and len(starts) <= _MAX_BASES:
        return Constants(list(starts.values()), {buffer: (i, 0) for i, buffer in enumerate(starts)})
    base = min(starts.values(), default=0)
    return Constants([base], {buffer: (0, at - base) for buffer, at in starts.items()})


def kernel_source(kernel: Kernel, headers: Sequence[str], constants: Constants) -> str:
    functions, outer = kernel.functions, kernel.outer()
    threads = functions[0].threads
    written = {kernel.workspace, *(buffer for function in functions for buffer in function.op.writes())}
    parameters = ["const int batch", "global const char *restrict weights"]
    parameters += [f"const uint base{i}" for i in range(len(constants.bases))]
    # A compiler may move accesses through a restrict pointer past a barrier, so what stages hand on has none.
    handed = written & {kernel.workspace, *(buffer for function in functions for buffer in function.op.reads())}
    for i, buffer in enumerate(outer):
        parameters.append(
            f"{pointer_type(buffer, 'global', buffer in written)}{'restrict ' * (buffer not in handed)}a{i}"
        )
    parameters += ["global uint *counts"] * kernel.persistent
    parameters += [f"const int a{i}_bytes" for i, buffer in enumerate(outer) if buffer.typed_at_run_time]

    kept = 128 if kernel.persistent else 0 if kernel.workspace else kernel.inner_bytes
    local = kept + max(function.scratch for function in functions)
    body = [
        f"local uint4 memory[{max(1, -(-local // 16))}] __attribute__((aligned(128)));",
        f"local char *const scratch = (local char *)memory + {kept};",
    ]
    texts: dict[str, int] = {}
    numbers = [texts.setdefault(function.text("@"), len(texts)) for function in functions]
    body += (_persistent if kernel.persistent else _in_turn)(kernel, numbers, constants)

    used = dict.fromkeys(
        [
            *headers,
            *["nvidia/persistent.cl"] * kernel.persistent,
            *(h for function in functions for h in function.headers),
        ]
    )
    return "\n".join(
        [
            f"#define THREADS {threads}",
            *map(kernel_text, used),
            *(text.replace("void @(", f"void stage{number}(") for text, number in texts.items()),
            f"kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void run({', '.join(parameters)}) {{",
            *body,
            "}\n",
        ]
    )


def _in_turn(kernel: Kernel, numbers: Sequence[int], constants: Constants) -> list[str]:
    """A lone stage spread over the launch, or a chain of them for each work-group's own positions."""
    if kernel.share is None:
        lines = ["const int first = 0, rows = batch, group = get_group_id(0), groups = get_num_groups(0);"]
    elif kernel.share.per_group == 1:
        lines = ["const int first = get_group_id(0), rows = 1, group = 0, groups = 1;"]
    else:
        lines = [
            "const uint share = get_group_id(0), shares = get_num_groups(0), group = 0, groups = 1;",
            "const int first = share * batch / shares, rows = (share + 1) * batch / shares - first;",
        ]
    calls, outer = [], kernel.outer()
    for function, number in zip(kernel.functions, numbers, strict=True):
        addresses = [_address(kernel, outer, constants, buffer) for buffer in function.operands]
        arguments: list[str | int] = []
        places = []
        for buffer, (address, size) in zip(function.operands, addresses, strict=True):
            fixed = buffer.role == "constant"
            arguments += [constants.places[buffer][1] if fixed else address, *([size] if size else [])]
            places.append((address if fixed else "{}", "{}" if size else ""))
        form = _call(function, number, places) + (" GROUP_BARRIER;" if kernel.share else "")
        calls.append(Call(form, tuple(arguments)))
    return lines + roll(calls)


def _persistent(kernel: Kernel, numbers: Sequence[int], constants: Constants) -> list[str]:
    """A work-group runs one stage. It first finds which, and on what, so that each function is compiled once."""
    count, outer = max(len(function.operands) for function in kernel.functions), kernel.outer()
    lines = [
        "const int first = 0, rows = batch, ticket = draw_ticket(counts, (local int *)memory);",
        "int group = ticket, groups, function = -1;",
        *(f"global char *p{i}; int p{i}_bytes;" for i in range(count)),
    ]
    calls, cases = [], dict[int, str]()
    for function, number in zip(kernel.functions, numbers, strict=True):
        taken, warm = f"function = {number};", ""
        for i, buffer in enumerate(function.operands):
            address, size = _address(kernel, outer, constants, buffer)
            taken += f" p{i} = (global char *)({address});" + (f" p{i}_bytes = {size};" if size else "")
            warm += f"warm(p{i}, {buffer.bytes}, group, groups); " * (buffer.role == "constant")
        work = function.work
        find = f"groups = CEIL(rows * {work.units}, {work.per_group}) * {work.times};"
        form = f"{find} if (group < groups) {{{{ {taken} goto found; }}}} group -= groups;"
        calls.append(Call(form, constants.offsets(function)))
        given = [(f"p{i}", f"p{i}_bytes" * buffer.typed_at_run_time) for i, buffer in enumerate(function.operands)]
        case = f"case {number}: {warm}await_shares(counts, ticket - group); {_call(function, number, given)} break;"
        cases.setdefault(number, case)
    return [*lines, *roll(calls), "found: switch (function) {", *cases.values(), "}", "hand_on(counts);"]


def _constants(function: DeviceFunction) -> list[Buffer]:
    return [buffer for buffer in function.operands if buffer.role == "constant"]


def _call(function: DeviceFunction, number: int, addresses: Sequence[tuple[str, str]]) -> str:
    arguments = []
    for buffer, (address, size) in zip(function.operands, addresses, strict=True):
        arguments.append(
            f"({pointer_type(buffer, function.parameter(buffer).space, buffer in function.op.writes())})({address})"
        )
        arguments += [size] * bool(size)
    return f"stage{number}({', '.join(arguments)}, scratch, rows, group, groups);"


def _address(kernel: Kernel, outer: list[Buffer], constants: Constants, buffer: Buffer) -> tuple[str, str]:
    """Where the work-group's part of a buffer starts, and the item size if it is known only at run time."""
    if buffer.role == "constant":
        return f"weights + (size_t)base{constants.places[buffer][0]} * {WEIGHT_ALIGNMENT} + {{}}", ""
    if buffer in kernel.inner:
        own = f"(global char *)a{len(outer) - 1}" + f" + get_group_id(0) * {kernel.inner_bytes}" * (
            not kernel.persistent
        )
        return f"{own if kernel.workspace else '(local char *)memory'} + {kernel.inner[buffer]}", ""
    name = f"a{outer.index(buffer)}"
    start = f"{name} + (size_t)first * {buffer.size}"
    return (f"{start} * {name}_bytes", f"{name}_bytes") if buffer.typed_at_run_time else (start, "")
