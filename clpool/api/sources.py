"""What `open_pool`, `add` and `swap` take, and how it becomes a Network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeGuard

from numpy.typing import ArrayLike

from clpool.api.options import bad_name, unknown_network
from clpool.errors import NetworkError, RequestError
from clpool.formats import Loadable, load, load_successor
from clpool.network.load_options import Board, LoadOptions, Outputs, Shapes, load_options
from clpool.network.network import Network
from clpool.network.torch import Module, is_module

Source = Network | Loadable
Weights = Mapping[str, ArrayLike] | Module
Names = str | Sequence[str] | None


class AddOptions(TypedDict, total=False):
    board: Board
    outputs: Outputs
    shapes: Shapes
    """These three are as for `load`."""
    like: str | None
    """For a module or a mapping of weights: the served network that they fit, where several would."""


def is_weights(source: object) -> TypeGuard[Weights]:
    return isinstance(source, Mapping) or is_module(source)


def read_add_options(name: str, source: Source | Weights, options: AddOptions) -> LoadOptions:
    if not isinstance(name, str) or not name:
        raise bad_name(name)
    if unknown := sorted(options.keys() - AddOptions.__optional_keys__):
        raise RequestError(f"expected options among {list(AddOptions.__annotations__)}, got {unknown}")
    loading = load_options(options.get("board"), options.get("outputs"), options.get("shapes"))
    if loading != LoadOptions() and (isinstance(source, Network) or is_weights(source)):
        raise RequestError(f"board, outputs and shapes apply to a file, and not to a {type(source).__name__}")
    if options.get("like") is not None and not is_weights(source):
        raise RequestError(f"like= applies to a module or a mapping of weights, and not to a {type(source).__name__}")
    return loading


def swapped_names(source: Source | Weights, network: Names) -> list[str | None]:
    if not isinstance(network, Sequence) or isinstance(network, str):
        return [network]
    if not network or not all(isinstance(name, str) for name in network):
        raise RequestError(f"expected network= to be a name or a list of names, got {network!r}")
    if len(network) > 1 and not is_weights(source):
        raise RequestError(f"several networks can take a module or a mapping of weights, not a {type(source).__name__}")
    return list(network)


def to_network(source: Any, loading: LoadOptions | None = None) -> Network:
    if isinstance(source, Network):
        return source
    if is_weights(source):
        raise NetworkError(
            f"expected a Network or a path, got {type(source).__name__}; clpool.from_torch makes a Network of a module"
        )
    return load(source, **vars(loading or LoadOptions()))


def successor(source: Any, old: Network) -> Network:
    """What a swap puts in place of `old`."""
    if is_weights(source):
        return old.with_weights(source)
    return source if isinstance(source, Network) else load_successor(source, old)


def sibling(weights: Weights, like: str | None, served: Mapping[str, Any], fetch: Callable[[str], Network]) -> Network:
    """The served network that `weights` fit, with them in place of its own.

    `served` gives each one's inputs, outputs and description, and `fetch` the whole Network.
    """
    if like is not None:
        if not isinstance(like, str) or like not in served:
            raise unknown_network(like, served)
        return successor(weights, fetch(like))
    if not is_module(weights) and len(served) > 1:  # the weights that it leaves out would come from any of them
        raise RequestError(f"expected like= to name the network that has the other weights, one of {list(served)}")
    fits: dict[str, Network] = {}
    reasons = []
    for name, network in served.items():
        kind = network.inputs, network.outputs, network.description
        if not any(kind == (served[x].inputs, served[x].outputs, served[x].description) for x in fits):
            try:
                fits[name] = successor(weights, fetch(name))
            except NetworkError as error:
                reasons.append(f"; not {name!r}: {error}")
    if len(fits) > 1:
        raise RequestError(f"the module fits networks that differ, so expected like= to name one of {list(fits)}")
    if not fits:
        raise NetworkError(
            f"expected a Network or a path, got a {type(weights).__name__} that fits no network in the pool"
            + "".join(reasons[:3])
        )
    return next(iter(fits.values()))
