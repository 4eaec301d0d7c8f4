"""The example's arguments as JSON, so that a swap can call a module as the export did. Nothing is pickled."""

import inspect
import math
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from clpool.errors import NetworkError
from clpool.network.interface import NetworkLike
from clpool.network.torch.arrays import to_array
from clpool.network.torch.call import Arguments
from clpool.network.torch.nesting import Branch, Constant, Leaf, Nesting, flatten
from clpool.network.torch.record import REMEDY, Example

_MAX_ELEMENTS = 1024
"""Of one position of an example. A longer one is stored in part, and filled up by repetition."""

_KINDS = {"tuple": tuple, "list": list, "dict": dict}

_in_this_process: dict[str, Nesting] = {}
"""The nestings that JSON cannot hold, since they have classes or objects of the user's."""


class _NotPlain(Exception):
    pass


def encode(arguments: Arguments) -> tuple[Any, dict[str, Example]]:
    try:
        nesting = _encode(arguments.nesting)
    except _NotPlain:
        _in_this_process[nesting := secrets.token_hex(16)] = arguments.nesting
    examples = {}
    for name, x in arguments.examples.items():
        ends = to_array(x[[0, -1]]).reshape(2, -1)[:, :_MAX_ELEMENTS]
        values = np.nan_to_num(ends, posinf=np.inf, neginf=-np.inf).astype("<f8" if x.is_floating_point() else "<i8")
        examples[name] = Example(str(x.dtype).removeprefix("torch."), arguments.axes[name], values.tobytes())
    return nesting, examples


def _encode(nesting: Nesting) -> Any:
    if isinstance(nesting, Leaf):
        return {"leaf": nesting.name}
    if isinstance(nesting, Constant):
        value = nesting.value
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return {"constant": nesting.name, "value": value}
        if type(value) not in _KINDS.values():
            raise _NotPlain
        items = value.items() if isinstance(value, dict) else enumerate(value)
        nesting = Branch(type(value), {key: Constant(nesting.name, item) for key, item in items})
    if nesting.kind not in _KINDS.values() or not all(type(key) in (str, int) for key in nesting.parts):
        raise _NotPlain
    return {"kind": nesting.kind.__name__, "parts": [[key, _encode(part)] for key, part in nesting.parts.items()]}


def decode(nesting: Any, examples: dict[str, Example], network: NetworkLike) -> Arguments:
    if isinstance(nesting, str) and nesting not in _in_this_process:
        raise NetworkError(
            "the example had arguments other than tensors, numbers, strings, tuples, lists and dicts, so only the"
            f" process that made the network can compare it with a module. {REMEDY}"
        )
    tensors = {}
    for name, example in examples.items():
        dtype = getattr(torch, example.dtype)
        ends = np.frombuffer(example.values, "<f8" if dtype.is_floating_point else "<i8").reshape(2, -1)
        tensors[name] = torch.tensor(np.stack([np.resize(x, network.inputs[name].shape) for x in ends])).to(dtype)
    found = _in_this_process[nesting] if isinstance(nesting, str) else _decode(nesting)
    return Arguments(found, tensors, {name: example.axis for name, example in examples.items()})


def _decode(node: dict[str, Any]) -> Nesting:
    if "leaf" in node:
        return Leaf(node["leaf"])
    if "constant" in node:
        return Constant(node["constant"], node["value"])
    return Branch(_KINDS[node["kind"]], {key: _decode(part) for key, part in node["parts"]})


def from_input_names(signature: inspect.Signature, network: NetworkLike) -> Iterator[Arguments]:
    """What the example may have been, for a record of version 1: with the batch first, or second as in an LSTM."""
    tensors = {name: torch.from_numpy(x) for name, x in network.sample_inputs(2).items()}
    values: dict[str, Any] = {}
    for name, x in tensors.items():
        parameter = max((p for p in signature.parameters if f"{name}_".startswith(f"{p}_")), key=len, default=name)
        if key := name[len(parameter) + 1 :]:
            values.setdefault(parameter, {})[key] = x
        else:
            values[parameter] = x
    values |= {p: tuple(x.values()) for p, x in values.items() if isinstance(x, dict) and all(map(str.isdigit, x))}
    nesting, _ = flatten(values, torch.is_tensor)
    yield Arguments(nesting, tensors, dict.fromkeys(tensors, 0))
    yield Arguments(
        nesting, tensors, {name: int(at > 0 and x.dim() == 3) for at, (name, x) in enumerate(tensors.items())}
    )
