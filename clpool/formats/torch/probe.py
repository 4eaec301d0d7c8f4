"""Runs a method on a few positions, to find where the batch lies in its results, and that it keeps positions apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from clpool.errors import NetworkError
from clpool.formats.torch.call import Call, Tensors
from clpool.formats.torch.state import to_array
from clpool.network.network import Network


@dataclass(frozen=True)
class Layout:
    """Where the batch lies in one output."""

    shape: tuple[int, ...]
    """The shape of one position."""
    axis: int | None
    """Where the batch goes among those axes. None if the output is the same for a batch of any size."""

    def batch_first(self, y: torch.Tensor, rows: int) -> torch.Tensor:
        if self.axis is None:
            return y.reshape(self.shape).expand(rows, *self.shape)
        return y.reshape(*self.shape[: self.axis], rows, *self.shape[self.axis :]).movedim(self.axis, 0)


@dataclass(frozen=True)
class Probe:
    rows: int
    """The batch to export with. With 1, any indexing by position is plain, but `squeeze()` breaks some methods."""
    layouts: dict[str, Layout]
    mixed: set[str] = field(default_factory=set)
    """Outputs that depend on the other positions of the batch, or are random."""
    sample_inputs: Tensors = field(default_factory=dict)
    sample_outputs: Tensors = field(default_factory=dict)
    """What the method gave for `sample_inputs`, with the batch first."""


def probe(call: Call) -> Probe:
    one, two, three = (call.attempt(call.repeated(rows)) for rows in (1, 2, 3))
    if isinstance(two, Exception) or isinstance(three, Exception):
        if isinstance(one, Exception):
            raise NetworkError(f"it fails on the example: {type(one).__name__}: {one}") from one
        # The method is written for one position at a time.
        return Probe(1, {name: Layout(tuple(y.squeeze(0).shape), 0) for name, y in one.items()})
    if two.keys() != three.keys():
        raise NetworkError("it returns a tensor for each position; stack them along a batch axis")
    layouts = {name: _layout(name, y.shape, three[name].shape) for name, y in two.items()}
    rows = 2 if isinstance(one, Exception) else 1
    inputs = {name: torch.cat([x[:1], _another(x)]) for name, x in call.examples.items()}
    if isinstance(beside_another := call.attempt(inputs), Exception):
        return Probe(rows, layouts)
    outputs = {name: layout.batch_first(beside_another[name], 2) for name, layout in layouts.items()}

    def differs(name: str) -> bool:
        a, b = (y[0].cpu().double() for y in (layouts[name].batch_first(two[name], 2), outputs[name]))
        return not torch.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)

    return Probe(rows, layouts, set(filter(differs, layouts)), inputs, outputs)


def _layout(name: str, of_two: Sequence[int], of_three: Sequence[int]) -> Layout:
    """From an output's shapes for batches of two and three. An axis of (batch * n) becomes one of n."""
    if of_two == of_three:
        return Layout(tuple(of_two), None)
    axis = next((axis for axis, (a, b) in enumerate(zip(of_two, of_three, strict=False)) if a != b), 0)
    before, after = tuple(of_two[:axis]), tuple(of_two[axis + 1 :])
    each = sum(of_two[axis : axis + 1]) // 2
    if (of_two, of_three) != tuple((*before, rows * each, *after) for rows in (2, 3)):
        raise NetworkError(
            f"output {name!r} has no batch axis: it is {list(of_two)} for two positions, and {list(of_three)} for three"
        )
    return Layout((*before, *after) if each == 1 else (*before, each, *after), axis)


def _another(example: torch.Tensor) -> torch.Tensor:
    """A second position. Examples are often all zeros, but only they can tell which integers are valid."""
    if example.is_floating_point() or example.dtype in (torch.bool, torch.uint8):
        return torch.from_numpy(np.random.default_rng(0).random(example[:1].shape) < 0.7).to(example)
    return example[-1:]


def disagreements(network: Network, found: Probe) -> list[str]:
    """The outputs that the network does not compute as the module did. Integers are left out: ties decide them."""
    if not found.sample_outputs:
        return []
    actual = network.reference({name: to_array(found.sample_inputs[name]) for name in network.inputs})

    def agrees(name: str) -> bool:
        expected = found.sample_outputs[name]
        array = to_array(expected)
        tolerance = 1e-2 if expected.element_size() >= 4 else 1e-1
        scale = np.abs(array[np.abs(array) < 1e4]).max(initial=1)  # without masked entries
        return bool(np.allclose(actual[name], array, tolerance, tolerance * scale, equal_nan=True))

    return [name for name in actual if found.sample_outputs[name].is_floating_point() and not agrees(name)]
