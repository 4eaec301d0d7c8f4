"""What a network remembers of its module, so that it can take new weights without another export.

A network's weights are the floating-point tensors that the method uses in eval mode. All else that the export relied
on is recorded, and new weights are refused where any of it differs. Reading a record needs no PyTorch.
"""

import base64
import zlib
from collections.abc import Container, Iterator, Mapping
from typing import Any, Self

import msgspec
import numpy as np

from clpool.errors import NetworkError
from clpool.network.graph import Array
from clpool.network.torch.arrays import checksum, to_array

VERSION = 2
"""Version 1 has no `call`."""

REMEDY = "To serve this module, swap in the network that clpool.from_torch makes of it"

_WRAPPED = ("module", "_orig_mod")  # what wrappers such as DataParallel and torch.compile call the module inside


class Example(msgspec.Struct):
    """One tensor of the example."""

    dtype: str
    axis: int
    """Where the method takes its batch axis."""
    values: bytes
    """The start of its first and of its last position, as little-endian int64 or float64."""


class RecordedCall(msgspec.Struct):
    """How the method was called, and what it did."""

    nesting: Any
    examples: dict[str, Example]
    """These two are as `arguments.encode` gives them."""
    rows: int
    outputs: dict[str, tuple[str, int | None]]
    """For each output of the network, its name in the method's result, and its batch axis there."""
    trace: str
    """A digest of the operations that lead to the outputs."""
    steps: list[str]
    """The digest of each of those operations, to find the first one that has changed."""
    derived: str | None = None
    """Something that the module computes from its state outside the method, and which a state_dict therefore lacks."""


class Record(msgspec.Struct):
    weights: dict[str, list[str]]
    """Each weight of the network, and the other names of the module's tensor where it is tied."""
    structure: dict[str, str]
    """The class of each layer, and the shape of each parameter and buffer."""
    constants: dict[str, str]
    """Checksums of the tensors that the network holds as constants."""
    attributes: dict[str, str]
    """The plain attributes that the method reads."""
    call: RecordedCall | None = None

    def to_metadata(self) -> dict[str, str | int]:
        """Compressed, since it goes to every client, and has several entries for each layer."""
        packed = base64.b64encode(zlib.compress(msgspec.json.encode(self))).decode()
        return {"module_record_version": VERSION, "module_record": packed}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, object]) -> Self:
        if "module_record" not in metadata:
            raise NetworkError(
                f"a module's weights can only be swapped into a network that came from clpool.from_torch. {REMEDY}"
            )
        if (version := metadata.get("module_record_version")) not in range(1, VERSION + 1):
            raise NetworkError(
                f"the network records its module in format {version}, and this clpool reads up to {VERSION}. {REMEDY}"
            )
        try:
            return msgspec.json.decode(zlib.decompress(base64.b64decode(str(metadata["module_record"]))), type=cls)
        except (ValueError, zlib.error) as error:
            raise NetworkError(f"the network's record of its module is damaged ({error}). {REMEDY}") from None

    def weights_in_state(self, state: Mapping[str, Any], wanted: Container[str]) -> dict[str, Array]:
        """The network's weights among a state_dict, or a part of one."""
        if self.call is not None and self.call.derived is not None:
            raise NetworkError(
                f"the module computes {self.call.derived} from its weights outside the method, as layers do that"
                " prepare for inference in eval(), so a state_dict is not enough; pass the module itself"
            )
        tensors = {self._name_of(str(key)): x for key, x in state.items() if not belongs_to_wrapper(str(key))}
        return self.weights_among(tensors, wanted)

    def weights_among(self, tensors: Mapping[str, Any], wanted: Container[str]) -> dict[str, Array]:
        """Copies of the wanted weights: a network that was loaded with fewer outputs has fewer.

        The other tensors must be as they were, or unused.
        """
        constants = {name: checksum(tensors[name]) for name in self.constants if name in tensors}
        compare(
            {name: self.constants[name] for name in constants},
            constants,
            "the network holds a tensor as a constant, as it does integers, booleans and masks with infinities",
        )
        weights = {}
        for name, others in self.weights.items():
            if given := [key for key in (name, *others) if key in tensors and name in wanted]:
                weights[name] = to_array(tensors[given[0]], given[0])
            for other in given[1:]:
                same = tensors[other] is tensors[given[0]]
                if not same and not np.array_equal(to_array(tensors[other], other), weights[name], equal_nan=True):
                    raise NetworkError(f"{given[0]!r} and {other!r} are tied in the network, but differ here. {REMEDY}")
        return weights

    def _name_of(self, key: str) -> str:
        if (name := key if key in self.weights else next(unwrapped_names(key, self.structure), None)) is None:
            raise NetworkError(f"the network's module has no parameter or buffer named {key!r}")
        return name


def belongs_to_wrapper(key: str) -> bool:
    return key.rpartition(".")[2] == "n_averaged"  # AveragedModel's count


def unwrapped_names(key: str, structure: Mapping[str, str], prefix: str = "") -> Iterator[str]:
    """The tensors of `structure` that a key of a state_dict may stand for. A real layer may be called `module` too."""
    first, dot, rest = key.partition(".")
    if not dot:
        if structure.get(prefix + first, "").startswith("a tensor "):
            yield prefix + first
        return
    if prefix + first in structure:
        yield from unwrapped_names(rest, structure, f"{prefix}{first}.")
    if first in _WRAPPED:
        yield from unwrapped_names(rest, structure, prefix)


def compare(recorded: Mapping[str, str], found: Mapping[str, str], problem: str) -> None:
    for name in (*recorded, *found):
        if (old := recorded.get(name, "absent")) != (new := found.get(name, "absent")):
            raise NetworkError(f"{problem}: {repr(name) if name else 'it'} was {old}, and is now {new}. {REMEDY}")
