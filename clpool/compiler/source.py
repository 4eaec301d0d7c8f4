"""Writes the kernel for one launch. No name or weight from a network's file appears in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clpool.compiler.function import DeviceFunction, kernel_text, pointer_type
from clpool.compiler.loops import Call, roll
from clpool.compiler.memory import ALIGNMENT
from clpool.compiler.ops import Buffer, ceil_div, round_up
from clpool.compiler.plan import WEIGHT_ALIGNMENT
from clpool.compiler.schedule import Kernel
from clpool.compiler.targets.base import Target

_MAX_BASES = 16
_READ_AHEAD = 33  # words that a persistent kernel reads past a record
_FEW_LINES = 256  # of weights: an op with no more, such as a norm, is passed over when the next op's are prefetched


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


def skips_empty(kernel: Kernel, target: Target) -> bool:
    """A CPU's kernels are warmed up on their widest grid. Those that have no barrier can return early from that."""
    return target.caps.is_cpu and kernel.functions[0].threads == 1


def kernel_source(kernel: Kernel, target: Target, constants: Constants) -> str:
    functions, outer = kernel.functions, kernel.outer()
    threads, persistent = functions[0].threads, kernel.context.persistent
    written = {kernel.workspace, *(buffer for function in functions for buffer in function.op.writes())}
    parameters = ["const int batch", "global const char *restrict weights"]
    parameters += [f"const uint base{i}" for i in range(len(constants.bases))]
    # A compiler may move accesses through a restrict pointer past a barrier, so what one op hands on has none.
    handed = written & {kernel.workspace, *(buffer for function in functions for buffer in function.op.reads())}
    for i, buffer in enumerate(outer):
        parameters.append(
            f"{pointer_type(buffer, 'global', buffer in written)}{'restrict ' * (buffer not in handed)}a{i}"
        )
    if persistent:
        parameters.append("global uint *counters")
    parameters += [f"const int a{i}_bytes" for i, buffer in enumerate(outer) if buffer.typed_at_run_time]

    kept = 128 if persistent else 0 if kernel.workspace else kernel.inner_bytes
    local = kept + max(function.scratch for function in functions)
    body = [
        f"local uint4 memory[{max(1, -(-local // 16))}] __attribute__((aligned(128)));",
        f"local char *const scratch = (local char *)memory + {kept};",
    ]
    texts: dict[str, int] = {}
    numbers = [texts.setdefault(function.text("@"), len(texts)) for function in functions]
    if (occupancy := max(kernel.context.occupancy, functions[0].occupancy)) > 1:
        body.append(f"OCCUPANCY({occupancy});")
    if target.builds_twice and not target.quick:
        body.append("SKIP_FIRST_BUILD;")
    qualifier = "OUTLINED" if target.builds_twice and len(texts) > 1 else "INLINE"
    if skips_empty(kernel, target):
        body.append("if (batch == 0) return;")
    body += (_run_tasks if persistent else _in_turn)(kernel, numbers, constants)

    macros = {"THREADS": threads, **target.macros}
    for function in functions:
        macros |= function.header_macros
    headers = dict.fromkeys([*target.headers, *(header for function in functions for header in function.headers)])
    return "\n".join(
        [
            *(f"#define {name} {value}" for name, value in macros.items()),
            *map(kernel_text, headers),
            *(
                [*_table(kernel, numbers, constants), *map(kernel_text, target.persistent_headers)]
                if persistent
                else []
            ),
            *(text.replace("INLINE void @(", f"{qualifier} void stage{number}(") for text, number in texts.items()),
            "kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) KERNEL_ATTRIBUTES",
            f"void run({', '.join(parameters)}) {{",
            *body,
            "}\n",
        ]
    )


def _in_turn(kernel: Kernel, numbers: Sequence[int], constants: Constants) -> list[str]:
    """One function spread over the launch, or several in turn for each work-group's own positions."""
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
            # A loop looks up offsets and not local addresses, since Intel's CPU runtime gets a table of those wrong.
            offset = constants.places[buffer][1] if buffer.role == "constant" else kernel.inner.get(buffer)
            arguments += [address if offset is None else offset, *([size] if size else [])]
            places.append(("{}" if offset is None else address, "{}" if size else ""))
        form = _call(function, number, places) + (" GROUP_BARRIER;" if kernel.share else "")
        calls.append(Call(form, tuple(arguments)))
    return lines + roll(calls)


def _table(kernel: Kernel, numbers: Sequence[int], constants: Constants) -> list[str]:
    """A persistent kernel's records. An operand is a place in the weights or the workspace, or an argument."""
    functions, outer = kernel.functions, kernel.outer()
    lines = [_weight_lines(function, constants) for function in functions]
    records = []
    for op, (function, number) in enumerate(zip(functions, numbers, strict=True)):
        work, following = function.work, next((found for found in lines[op + 1 :] if found[1] > _FEW_LINES), (0, 0))
        words = [number, work.units, work.per_group, work.times, *lines[op], *following, len(kernel.waits[op])]
        for earlier in kernel.waits[op]:
            words += [earlier, functions[earlier].work.units * functions[earlier].work.times]
        for buffer in function.operands:
            if buffer.role == "constant":
                words.append(constants.places[buffer][1] // WEIGHT_ALIGNMENT)
            else:
                words.append(
                    len(outer) + kernel.inner[buffer] // ALIGNMENT if buffer in kernel.inner else outer.index(buffer)
                )
        records.append(", ".join(map(str, [len(words) + 1, *words])) + ",")
    sizes = f"#define OPS {len(functions)}\n#define BATCH {round_up(kernel.context.batch, 32)}"
    return [sizes, "constant uint ops[] = {", *records, "0, " * _READ_AHEAD + "};"]


def _weight_lines(function: DeviceFunction, constants: Constants) -> tuple[int, int]:
    """The first cache line of the op's constants and their count, or those of its largest if they lie far apart."""
    spans = [(constants.places[buffer][1], buffer.bytes) for buffer in _constants(function)] or [(0, 0)]
    start, end = min(spans)[0], sum(max(spans))
    if end - start > sum(size + WEIGHT_ALIGNMENT for _, size in spans):
        start, size = max(spans, key=lambda span: span[1])
        end = start + size
    return start // WEIGHT_ALIGNMENT, ceil_div(end - start, WEIGHT_ALIGNMENT)


def _run_tasks(kernel: Kernel, numbers: Sequence[int], constants: Constants) -> list[str]:
    """Each function is compiled once, and finds its operands in the record of the op that it runs."""
    outer, cases = kernel.outer(), []
    for number in dict.fromkeys(numbers):
        alike = [function for function, own in zip(kernel.functions, numbers, strict=True) if own == number]
        addresses = []
        for i, buffers in enumerate(zip(*(function.operands for function in alike), strict=True)):
            word = f"ops[operands + {i}]"
            if buffers[0].role == "constant":
                addresses.append((f"own_weights + (size_t){word} * {WEIGHT_ALIGNMENT}", ""))
                continue
            slots = sorted({outer.index(buffer) for buffer in buffers if buffer not in kernel.inner})
            choices = [f"(global char *)a{slot}" for slot in slots]
            if any(buffer in kernel.inner for buffer in buffers):
                choices.append(f"(global char *)a{len(outer) - 1} + (size_t)({word} - {len(outer)}) * {ALIGNMENT}")
            size = _select(word, slots, [f"a{slot}_bytes" for slot in slots]) if buffers[0].typed_at_run_time else ""
            addresses.append((_select(word, slots, choices), size))
        cases.append(f"case {number}: {_call(alike[0], number, addresses)} break;")
    weights = f"global const char *const own_weights = weights + (size_t)base0 * {WEIGHT_ALIGNMENT};"
    return [weights, "RUN_TASKS(switch (function) {", *cases, "})"]


def _select(word: str, keys: Sequence[int], choices: Sequence[str]) -> str:
    """C for the choice whose key is `word`, or else the last."""
    return (
        "".join(f"{word} == {key} ? {choice} : " for key, choice in zip(keys, choices[:-1], strict=False)) + choices[-1]
    )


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
    """Where the work-group's part of a buffer starts, with {} for any offset, and its item size if that varies."""
    if buffer.role == "constant":
        return f"weights + (size_t)base{constants.places[buffer][0]} * {WEIGHT_ALIGNMENT} + {{}}", ""
    if buffer in kernel.inner:
        own = f"(global char *)a{len(outer) - 1} + get_group_id(0) * {kernel.inner_bytes}"
        return f"{own if kernel.workspace else '(local char *)memory'} + {{}}", ""
    name = f"a{outer.index(buffer)}"
    start = f"{name} + (size_t)first * {buffer.size}"
    return (f"{start} * {name}_bytes", f"{name}_bytes") if buffer.typed_at_run_time else (start, "")
