"""Writes expressions as OpenCL C, a vector at a time.

One variable is split into a chunk number `j` and a lane. Whatever is the same in all lanes is computed once,
aligned runs of memory are read as vectors, float arithmetic is done on vectors, and the rest lane by lane.
Lanes past the variable's extent compute nonsense from addresses that are in range; the caller masks them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from clpool.compiler.ops import HALF, Buffer, ceil_div
from clpool.compiler.symbols import Index, Node, Substitution, clamp, literal, unclamped, variable
from clpool.network.graph import BOOL, FLOAT, DType
from clpool.network.pointwise import FUNCTIONS

_LANE = "lane"
_INFIX = {"add": "+", "sub": "-", "mul": "*", "equal": "==", "less": "<", "less_equal": "<=", "and": "&", "or": "|"}


def c_type(dtype: DType, width: int = 1) -> str:
    if dtype.kind == "f":
        name = "half" if dtype == HALF else "float"
    else:
        name = "u" * (dtype.kind != "i") + {1: "char", 2: "short", 4: "int", 8: "long"}[dtype.itemsize]
    return name + str(width) * (width > 1)


@dataclass(frozen=True)
class Pointer:
    """How a device function names a buffer."""

    name: str
    space: str


class Emitter:
    """Collects the statements of one block. Variable `v` is `_v` in C, and the position is `_p`."""

    def __init__(self, pointer: Callable[[Buffer], Pointer], lane: str, extent: int, width: int) -> None:
        self.lines: list[str] = []
        self.width = width
        self._pointer = pointer
        self._extent = extent
        self._names: dict[tuple[Node, bool], str] = {}
        self.spread = Substitution({lane: variable("j", ceil_div(extent, width)) * width + variable(_LANE, width)})
        self._lanes = [Substitution({_LANE: Index((), k)}) for k in range(width)]

    def vector(self, value: Node) -> str:
        """A C expression of the full width for a spread value."""
        if self.width == 1:
            return self.scalar(value)
        if (value, True) not in self._names:
            self._names[value, True] = self._define(c_type(value.dtype, self.width), self._vector(value))
        return self._names[value, True]

    def scalar(self, value: Node) -> str:
        if (value, False) not in self._names:
            self._names[value, False] = self._define(c_type(value.dtype), self._scalar(value))
        return self._names[value, False]

    def provide(self, value: Node, code: str) -> None:
        """Use this C, of the full width, for a spread value."""
        self._names[value, True] = self._define(c_type(value.dtype, self.width), code)

    def masked(self, code: str, fill: str) -> str:
        """A float vector, with `fill` in the lanes past the extent."""
        if self._extent % self.width == 0:
            return code
        numbers = f"(int{self.width})({', '.join(map(str, range(self.width)))})"
        return f"({numbers} + _j * {self.width} < {self._extent} ? {code} : (float{self.width})({fill}))"

    def start(self, buffer: Buffer, index: Index) -> Index | None:
        """Where the lanes begin, if a spread index covers one aligned vector of the buffer."""
        first = index - variable(_LANE, self.width)
        steady = buffer.role == "constant" or buffer.size % self.width == 0
        if _LANE in first.free or first.alignment % self.width or not steady or buffer.dtype.kind != "f":
            return None
        return first if first.low >= 0 and index.high < buffer.size and not buffer.typed_at_run_time else None

    def halves(self, value: Node) -> tuple[str, float] | None:
        """C for a spread value as it is stored, and its scale, if it is one aligned vector of halves or else zero."""
        guards = []
        while value.op == "where" and value.args[0].op == "within" and value.args[2] == literal(0, FLOAT):
            guards.append(value.args[0])
            value = value.args[1]
        if value.op != "load" or (buffer := value.args[0]).dtype != HALF or not (first := self.start(*value.args)):
            return None
        row = first - variable("j", ceil_div(self._extent, self.width)) * self.width
        zeros_follow = buffer.padded and buffer.extent == self._extent and row.alignment % buffer.pitch == 0
        if (self._extent % self.width and not zeros_follow) or not all(map(_uniform, guards)):
            return None
        kind, address = f"halves{self.width}", self.address(buffer, unclamped(first, guards))
        code = f"*({self._pointer(buffer).space} const {kind} *)({address})"
        return (f"{' && '.join(map(self.scalar, guards))} ? {code} : ({kind})0" if guards else code), buffer.scale

    def store_vector(self, buffer: Buffer, first: Index, code: str) -> None:
        kind = "HALF" if buffer.dtype == HALF else "FLOAT"
        space, code = self._pointer(buffer).space, scaled(code, 1 / buffer.scale)
        self.lines.append(f"STORE_{kind}({self.width}, {space}, {self.address(buffer, first)}, {code});")

    def store_lanes(self, buffer: Buffer, index: Index, code: str) -> None:
        for k, lane in enumerate(self._lanes[: self._extent]):
            address, part = self.address(buffer, lane.index(index)), f"{code}.s{k:x}" if self.width > 1 else code
            part = scaled(part, 1 / buffer.scale)
            line = f"STORE_ONE_HALF({address}, {part});" if buffer.dtype == HALF else f"*({address}) = {part};"
            ragged = 0 < self._extent % self.width <= k
            self.lines.append(f"if (_j < {self._extent // self.width}) {line}" if ragged else line)

    def _define(self, type_name: str, code: str) -> str:
        name = f"_{len(self.lines)}"
        self.lines.append(f"const {type_name} {name} = {code};")
        return name

    def _vector(self, value: Node) -> str:
        type_name = c_type(value.dtype, self.width)
        if value.op == "result":
            return str(value.args[0]) if value.args else "_result"
        if _uniform(value):
            return f"({type_name})({self.scalar(value)})"
        if value.op == "load":
            return scaled(self._load_vector(*value.args), value.args[0].scale)
        if value.op == "where" and value.dtype == FLOAT:
            condition, yes, no = value.args
            if _uniform(condition):
                return f"{self.scalar(condition)} ? {self.vector(yes)} : {self.vector(no)}"
            test = f"convert_int{self.width}({self.vector(condition)}) != 0"
            return f"{test} ? {self.vector(yes)} : {self.vector(no)}"
        if value.op != "cast" and value.dtype == FLOAT:
            return _float_form(value.op, type_name, [self.vector(arg) for arg in value.args])
        if value.op == "within":
            lanes = [self.scalar(lane.value(value)) for lane in self._lanes]
        else:
            operands = [self.vector(arg) for arg in value.args]
            lanes = [_form(value, [f"{name}.s{k:x}" for name in operands]) for k in range(self.width)]
        return f"({type_name})({', '.join(f'({c_type(value.dtype)})({lane})' for lane in lanes)})"

    def _load_vector(self, buffer: Buffer, index: Index) -> str:
        if code := self._load_aligned(buffer, index):
            return code
        indices = [lane.index(index) for lane in self._lanes]
        lowest = min(indices, key=lambda at: at.offset)
        shifts = [at - lowest for at in indices]
        shuffled = not any(shift.terms or shift.offset >= self.width for shift in shifts)
        if shuffled and (code := self._load_aligned(buffer, lowest + variable(_LANE, self.width))):
            return f"{code}.s{''.join(f'{shift.offset:x}' for shift in shifts)}"
        in_a_row = shifts == [Index((), k) for k in range(self.width)]
        if in_a_row and buffer.dtype.kind == "f" and lowest.low >= 0 and index.high < buffer.size:
            at, n = self._define("int", self._offset(buffer, lowest)), self.width
            forms = f"vload{n}(0, {{}} + {at})", f"vload_half{n}(0, {{}} + {at})"
            return self._typed(buffer, *forms, f"convert_float{n}({forms[0]})")
        return self._load_lanes(buffer, indices)

    def _load_aligned(self, buffer: Buffer, index: Index) -> str | None:
        if (first := self.start(buffer, index)) is None:
            return None
        kind = "HALF" if buffer.dtype == HALF else "FLOAT"
        return f"LOAD_{kind}({self.width}, {self._pointer(buffer).space}, {self.address(buffer, first)})"

    def _load_lanes(self, buffer: Buffer, indices: list[Index]) -> str:
        offsets = [self._define("int", self._offset(buffer, clamp(index, buffer.size))) for index in indices]
        type_name = c_type(FLOAT if buffer.dtype == HALF else buffer.dtype, len(offsets))
        forms = "{{0}}[{}]", "vload_half({}, {{0}})", "(float){{0}}[{}]"
        return self._typed(buffer, *(f"({type_name})({', '.join(map(form.format, offsets))})" for form in forms))

    def _typed(self, buffer: Buffer, plain: str, half: str, byte: str) -> str:
        """The form of a load, with a place for the pointer, that suits the buffer's type."""
        name = self._pointer(buffer).name
        if not buffer.typed_at_run_time:
            return (half if buffer.dtype == HALF else plain).format(name)
        plain, half = plain.format(f"((global const float *){name})"), half.format(f"(global const half *){name}")
        return f"{name}_bytes == 1 ? {byte.format(name)} : {name}_bytes == 4 ? {plain} : {half}"

    def _scalar(self, value: Node) -> str:
        match value.op:
            case "result":
                return "_result"
            case "literal":
                return c_literal(value.args[0], value.dtype)
            case "load":
                return scaled(self._load_lanes(value.args[0], [value.args[1]]), value.args[0].scale)
            case "within":
                return f"(uint)({self._index(value.args[0])}) < {value.args[1]}u"
        return _form(value, [self.scalar(arg) for arg in value.args])

    def address(self, buffer: Buffer, index: Index) -> str:
        return f"{self._pointer(buffer).name} + ({self._offset(buffer, index)})"

    def _offset(self, buffer: Buffer, index: Index) -> str:
        return ("" if buffer.role == "constant" else f"_p * {buffer.size} + ") + self._index(index)

    def _index(self, index: Index) -> str:
        terms = [self._atom(atom) + f" * {factor}" * (factor != 1) for atom, factor in index.terms]
        return " + ".join(terms + [str(index.offset)] * (index.offset != 0 or not terms))

    def _atom(self, atom: Node) -> str:
        first, second = atom.args[:2]
        if atom.op == "variable":
            return f"_{first}"
        if (atom, False) not in self._names:
            if atom.op == "lookup":
                given = self.scalar(first)
                code = f"clamp((long){given} + ({given} < 0 ? {second} : 0), 0L, {second - 1}L)"
            elif atom.op == "clamp":
                code = f"min(max({self._index(first)}, 0), {second - 1})"
            else:
                code = f"(uint)({self._index(first)}) {'/' if atom.op == 'quotient' else '%'} {second}u"
            self._names[atom, False] = self._define("int", code)
        return self._names[atom, False]


def c_literal(text: str, dtype: DType) -> str:
    """C for a number as Python's repr writes it."""
    if dtype == FLOAT:
        return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text, f"{text}f")
    return str(int(text == "True")) if dtype == BOOL else f"({c_type(dtype)}){int(text) % (1 << 64)}UL"


def scaled(code: str, factor: float) -> str:
    return code if factor == 1 else f"({code}) * {float(factor)}f"


def _uniform(value: Node) -> bool:
    return not value.free & {_LANE, "result"}


def _float_form(op: str, type_name: str, operands: list[str]) -> str:
    if op in _INFIX:
        return f"{operands[0]} {_INFIX[op]} {operands[1]}"
    return f"OP_{op.upper()}({type_name}, {', '.join(operands)})"


def _form(value: Node, operands: list[str]) -> str:
    """One lane of an operation."""
    if value.op == "cast":
        return f"{operands[0]} != 0" if value.dtype == BOOL else f"({c_type(value.dtype)}){operands[0]}"
    if value.op == "where":
        return "{} ? {} : {}".format(*operands)
    if value.dtype == FLOAT or value.op in _INFIX:
        return _float_form(value.op, "float", operands)
    return FUNCTIONS[value.op].integer_code.format(*operands)
