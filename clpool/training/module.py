"""`SharedModule`: stands in for a PyTorch module in actors, and sends their calls to one server."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

from clpool.client.blocking import BlockingClient
from clpool.errors import NetworkError, RequestError
from clpool.formats.torch import from_torch
from clpool.network.torch import Module, is_module
from clpool.network.torch.record import Record, belongs_to_wrapper, unwrapped_names
from clpool.pool.settings import Options, read_settings
from clpool.serve.spawn import start_server

if TYPE_CHECKING:
    from clpool.training.methods import Method


class SharedModule:
    """Computes what `module` does in eval mode, for any number of threads and processes on this machine.

    `example` is an argument of `forward`, or a tuple of its arguments, as for `from_torch`. `methods` gives such an
    example for each other method that is to be shared. The options are those of `open_pool`.

    Calls take the module's arguments, and return its results as CPU tensors. A copy made by pickling or by a fork
    holds no weights, and calls the same server. That ends with the `with` block, with `close`, or with this process.

    Arguments go by position or by name, nested as in the example. They may be NumPy arrays, or tensors on any device.
    Plain attributes such as `action_size` can be read, and have the value that they had when this was made, or last
    loaded by the process that made it. `client` is the BlockingClient behind it, for `statistics()` or `wait_ready()`.
    """

    training = False

    def __init__(
        self,
        module: Module,
        example: object = None,
        *,
        methods: Mapping[str, object] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(methods, Mapping | None) or not all(isinstance(name, str) for name in methods or ()):
            raise NetworkError(f"expected methods= to map the names of methods to examples, got {methods!r}")
        examples = ({} if example is None else {"forward": example}) | dict(methods or {})
        if not examples:
            raise NetworkError("expected an example of forward's arguments, or methods= with an example for each")
        read_settings(options)  # a mistake in them is reported before the exports, which take seconds
        networks = {name: from_torch(module, given, method=name) for name, given in examples.items()}

        from clpool.training.attributes import plain_attributes
        from clpool.training.methods import describe_method

        described = {name: describe_method(module, name, examples[name], networks[name]) for name in networks}
        keys = list(module.state_dict())
        with ExitStack() as undo:
            server = undo.enter_context(start_server(networks, **options))
            client = undo.enter_context(BlockingClient(server.address))
            self.__setstate__((client, described, plain_attributes(module), keys))
            self._undo, self._module, self._owner = undo.pop_all(), module, os.getpid()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._client, self._methods, self._attributes, self._keys

    def __setstate__(self, state: tuple[BlockingClient, dict[str, "Method"], dict[str, bytes], list[str]]) -> None:
        self._client, self._methods, self._attributes, self._keys = state
        self._owner, self._values = 0, dict[str, Any]()
        for name, method in sorted(self._methods.items()):
            *path, last = name.split(".")
            holder: Any = self
            for step in path:
                holder = vars(holder).setdefault(step, SimpleNamespace())
            vars(holder)[last] = partial(method.call, self._client, name if len(self._methods) > 1 else None)

    def __deepcopy__(self, _: object) -> NoReturn:
        raise RequestError("a copy of a SharedModule would share its weights; make another one from a module")

    def __repr__(self) -> str:
        return f"<clpool.SharedModule with {', '.join(self._methods)}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_values" not in vars(self):
            raise AttributeError(name)
        if name not in self._values:
            if name not in self._attributes:
                raise AttributeError(
                    f"the shared module has no {name!r}: it has the methods {list(self._methods)}, to which methods="
                    " adds others, and the module's plain attributes"
                )
            self._values[name] = pickle.loads(self._attributes[name])
        return self._values[name]

    @property
    def client(self) -> BlockingClient:
        """This process's client of the server, for `statistics` or `wait_ready`. Each method is a network there."""
        return self._client

    def load_state_dict(self, state_dict: Mapping[str, Any] | Module, strict: bool = True) -> None:
        """Serve these weights from now on, in all methods and all copies at once. A module may be given instead.

        Raises NetworkError, and changes nothing, if the methods would not then compute what the module does.

        In the process that made this, the module's other tensors and settings count too. Another process changes only
        the tensors in the state, unless it passes the module itself.
        """
        names = list(self._methods)
        if is_module(state_dict):
            self._client.swap(state_dict, names)
            return
        if not isinstance(state_dict, Mapping):
            raise NetworkError(f"expected a state_dict or a module, got {type(state_dict).__name__}")
        state, whole = self._fitting(state_dict, strict)
        if not whole or self._owner != os.getpid():  # only the process that made this has the module
            self._client.swap(state, names)
            return

        from clpool.network.torch.eval_mode import load_state
        from clpool.network.torch.replica import replica
        from clpool.training.attributes import plain_attributes

        with replica(self._module) as (module, copies):
            with copies:
                load_state(module, state)
            self._client.swap(module, names)
        self._attributes, self._values = plain_attributes(self._module), {}

    def _fitting(self, state: Mapping[str, Any], strict: bool) -> tuple[dict[str, Any], bool]:
        """The entries that the module has, and whether they are all that it has."""
        structure = Record.from_metadata(self._client.networks[next(iter(self._methods))].metadata).structure

        def unwrapped(keys: Iterable[str]) -> dict[str, str]:
            own = (key for key in keys if not belongs_to_wrapper(str(key)))
            return {next(unwrapped_names(str(key), structure), key): key for key in own}

        expected, given = unwrapped(self._keys), unwrapped(state)
        missing, unexpected = [n for n in expected if n not in given], [given[n] for n in given if n not in expected]
        if strict and (missing or unexpected):
            raise NetworkError(f"the state does not fit the module: it lacks {missing[:4]}, and has {unexpected[:4]}")
        return {key: state[key] for name, key in given.items() if name in expected}, not missing

    def eval(self) -> Self:
        return self

    def train(self, mode: bool = True) -> Self:
        """Only `train(False)` is allowed."""
        if mode:
            raise RequestError("a SharedModule is always in eval mode; train the module, and then load its state_dict")
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Changes nothing: the server chooses the device, and results are on the CPU."""
        return self

    def cpu(self) -> Self:
        return self

    def parameters(self) -> Iterator[Any]:
        """One empty tensor, so that `next(model.parameters()).device` tells code to keep its inputs on the CPU."""
        import torch

        yield torch.empty(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        (self._undo if self._owner == os.getpid() else self._client).__exit__(*error)

    def close(self) -> None:
        """End the server, once it has answered the calls in progress. A copy only closes its own connection."""
        self.__exit__(None, None, None)
