"""Runs a method on a few positions, to find where the batch lies in its results, and that it keeps positions apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from clpool.errors import NetworkError
from clpool.network.torch.call import Call, choose_outputs, failure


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


def probe(call: Call, outputs: Sequence[str | None] | None) -> Probe:
    """This also sets the call's `outputs`, from the argument of `from_torch`."""
    one, two, three = (call.attempt(call.repeated(rows)) for rows in (1, 2, 3))
    if isinstance(two, Exception) or isinstance(three, Exception):
        if isinstance(one, Exception):
            raise failure(one) from one
        # The method is written for one position at a time.
        call.outputs = choose_outputs(list(one), outputs)
        return Probe(1, {name: Layout(tuple(one[y].squeeze(0).shape), 0) for name, y in call.outputs.items()})
    if two.keys() != three.keys():
        raise NetworkError("it returns a tensor for each position; stack them along a batch axis")
    call.outputs = choose_outputs(list(two), outputs)
    layouts = {name: _layout(name, two[y].shape, three[y].shape) for name, y in call.outputs.items()}
    rows = 2 if isinstance(one, Exception) else 1
    inputs = {name: torch.cat([x[:1], another_position(x)]) for name, x in call.examples.items()}
    if isinstance(beside_another := call.attempt(inputs), Exception):
        return Probe(rows, layouts)

    def differs(name: str) -> bool:
        a, b = (
            layouts[name].batch_first(y, 2)[0].cpu().double() for y in (two[call.outputs[name]], beside_another[name])
        )
        return not torch.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)

    return Probe(rows, layouts, set(filter(differs, layouts)))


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


def another_position(example: torch.Tensor) -> torch.Tensor:
    """A second position. Examples are often all zeros, but only they can tell which integers are valid."""
    if example.is_floating_point() or example.dtype in (torch.bool, torch.uint8):
        return torch.from_numpy(np.random.default_rng(0).random(example[:1].shape) < 0.7).to(example)
    return example[-1:]
