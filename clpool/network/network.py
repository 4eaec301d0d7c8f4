"""A loaded network, as users hold it."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from clpool.errors import NetworkError
from clpool.network.arrays import Inputs, check_inputs
from clpool.network.builder_arguments import own_array
from clpool.network.graph import Array, Graph, Tensor, TensorSpec, constant, evaluate
from clpool.network.load_options import LoadOptions
from clpool.network.serialised import save
from clpool.network.symmetry import Symmetries, Tensors, declare
from clpool.network.torch import Module, is_module, is_tensor
from clpool.network.torch.record import Record

Sampler = Callable[[np.random.Generator, int], Mapping[str, Array]]
"""Makes so many positions that look like a format's real inputs. Picklable: it goes to device processes."""

Metadata = Mapping[str, str | int | float | bool]

_COPYING_THREADS = 4
_THREADED_ELEMENTS = 1 << 22
_COUNTER = "num_batches_tracked"
_REFERENCE_ELEMENTS = 1 << 21  # the reference takes a large batch in pieces, so that no tensor grows past this


class Network:
    """An immutable network that belongs to no device. Get one from `load`, `from_torch` or `Builder.build`.

    `inputs` and `outputs` map each tensor's name to the shape of one position and its type. `description` is for people
    to read, and its wording may change.
    """

    def __init__(
        self, graph: Graph, description: str, sampler: Sampler | None = None, metadata: Metadata | None = None
    ) -> None:
        self._graph = graph
        """A pool may put an equal one in its place at any time, so a computation reads this once."""
        self.description = description
        self.inputs = {name: TensorSpec(x.shape, x.dtype) for name, x in graph.inputs.items()}
        self.outputs = {name: TensorSpec(x.shape, x.dtype) for name, x in graph.outputs.items()}
        self._symmetries: Symmetries | None = None
        self._load_options = LoadOptions()
        self._sampler = sampler
        self._metadata = dict(metadata or {})

    def __repr__(self) -> str:
        return f"<clpool.Network {self.description}>"

    @property
    def metadata(self) -> Metadata:
        """What the network's file declares about it. It is read-only."""
        return MappingProxyType(self._metadata)

    @property
    def weights(self) -> Mapping[str, Array]:
        """The weight arrays by name. They are read-only."""
        return MappingProxyType(
            {t.name: np.broadcast_to(t.value, t.shape) for t in self._graph.tensors if t.name and t.value is not None}
        )

    def with_weights(self, weights: Mapping[str, ArrayLike] | Module) -> "Network":
        """Return a network that has copies of these arrays in place of the weights of the same names.

        An unknown name raises NetworkError, except for the `num_batches_tracked` counters in a PyTorch state_dict.

        A network from `from_torch` also takes a module, or its whole state_dict. It raises NetworkError where it would
        not then compute what the module does. The module is left as it was.
        """
        return self._with_weights(weights, copies=True)

    def _with_weights(self, weights: Mapping[str, ArrayLike] | Module, *, copies: bool) -> "Network":
        """Without `copies` the new network may read the caller's arrays, until it is given memory of its own."""
        if is_module(weights):
            from clpool.network.torch.swap import with_module

            return with_module(self, weights)
        if not isinstance(weights, Mapping):
            raise NetworkError(f"expected a mapping from names to arrays, got {type(weights).__name__}")
        if "module_record" in self._metadata:
            weights = Record.from_metadata(self._metadata).weights_in_state(weights, self.weights)
        elif (folded := self._metadata.get("folded_weight")) and any(map(is_tensor, weights.values())):
            raise NetworkError(
                f"the exporter folded or transposed weights such as {folded!r}, so a module's tensors do not fit this"
                " network; use clpool.from_torch, or export with optimize=False: see docs/operators.md"
            )
        return self._with_arrays(weights, copies=copies)

    def _with_arrays(self, weights: Mapping[str, ArrayLike], *, copies: bool = True) -> Self:
        known = self.weights
        if unknown := [name for name in weights if name not in known and not str(name).endswith(_COUNTER)]:
            more = f" and {len(unknown) - 4} more" if len(unknown) > 4 else ""
            raise NetworkError(
                f"the network has no weights named {unknown[:4]}{more}; Network.weights lists those that it has."
                " An ONNX exporter folds and renames weights unless told not to: see docs/operators.md"
            )

        def replace(tensor: Tensor) -> Tensor:
            try:
                array = own_array(weights[tensor.name], tensor.dtype, copy=copies)
            except NetworkError as error:
                raise NetworkError(f"weight {tensor.name!r}: {error}") from None
            new = constant(array, tensor.name)
            if new.shape != tensor.shape:
                raise NetworkError(f"weight {tensor.name!r}: expected {list(tensor.shape)}, got {list(new.shape)}")
            return new

        graph = self._graph
        old = [tensor for tensor in graph.tensors if tensor.name in weights]
        weights = {tensor.name: weights[tensor.name] for tensor in old}  # a mapping may read them from one open file
        with ThreadPoolExecutor(_COPYING_THREADS) as threads:
            large = sum(tensor.size for tensor in old) >= _THREADED_ELEMENTS
            replaced = dict(zip(old, (threads.map if large else map)(replace, old), strict=True))
        network = copy.copy(self)
        network._graph = graph.rewrite(lambda _, tensor: replaced.get(tensor))
        return network

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network to a file that `load` reads. An old file stays whole until the new one replaces it.

        The file has the weights, metadata and symmetries, a version and a checksum. `clpool/network/serialised.py`
        gives its layout.
        """
        save(self, path)

    def with_symmetries(
        self, board: Sequence[int], tensors: Tensors, transforms: Iterable[int] | None = None
    ) -> "Network":
        """Return a copy of the network that accepts requests with `symmetry=`.

        `board` is (rows, columns), and `tensors` names the inputs and outputs that flip and rotate with it. If a
        tensor's shape does not show how it follows the board, pass a mapping from its name to a permutation for each
        transform. By default, `transforms` has all those that fit the board.

        A tensor may end in the board's shape, in whole flattened boards, in one flattened board and then moves that
        stay in place, or in one element for each column. Element i of a permutation says where element i of the
        transformed tensor comes from. A board that is not square has only the transforms 0 to 3, and Connect Four needs
        `transforms=[0, 2]`.
        """
        network = copy.copy(self)
        network._symmetries = declare(self.inputs, self.outputs, board, tensors, transforms)
        return network

    def sample_inputs(self, rows: int, seed: int = 0) -> dict[str, Array]:
        """Return random positions by input name, for checks and benchmarks.

        They are game-like for the engines' formats, and otherwise sparse zeros and ones.
        """
        rng = np.random.default_rng(seed)
        if self._sampler is not None:
            return dict(self._sampler(rng, rows))
        return {
            name: (rng.random((rows, *spec.shape), np.float32) < 0.2).astype(spec.dtype)
            for name, spec in self.inputs.items()
        }

    def reference(self, inputs: Inputs) -> dict[str, Array]:
        """Compute the outputs for `inputs` with NumPy in float32. Devices are checked against this."""
        arrays, rows, single = check_inputs(self.inputs, inputs)
        results = {name: np.empty((rows, *spec.shape), spec.dtype) for name, spec in self.outputs.items()}
        graph = self._graph
        step = max(1, _REFERENCE_ELEMENTS // max(t.size for t in graph.tensors if not t.static))
        for first in range(0, rows, step):
            piece = slice(first, first + step)
            given = {x: a[piece].astype(x.dtype) for x, a in zip(graph.inputs.values(), arrays, strict=True)}
            for result, array in zip(results.values(), evaluate(graph.outputs.values(), given), strict=True):
                result[piece] = array
        return {name: result[0, ...] for name, result in results.items()} if single else results
