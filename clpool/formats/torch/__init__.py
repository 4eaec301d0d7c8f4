"""PyTorch modules in memory. Importing this package imports neither PyTorch nor onnx."""

from collections.abc import Sequence
from importlib.util import find_spec

from clpool.errors import NetworkError
from clpool.network.network import Network
from clpool.network.torch import Module, is_module


def from_torch(
    module: Module, example: object, *, method: str = "forward", outputs: Sequence[str | None] | None = None
) -> Network:
    """The network that a method of a PyTorch module computes in eval mode. `pool.swap(module)` updates its weights.

    `example` is the method's argument, or a tuple of its arguments, with a batch axis on each tensor. `method` may
    also name a submodule. Inputs are named after the method's parameters. Outputs are named after the keys or fields
    of its result, or else `output`, or `output_0`, `output_1` and so on. `outputs` either picks among those names, or
    gives each tensor of the result a new name, with None for one to leave out.

    The module is left as it was. Raises NetworkError, which names the cause.

    The example must be a valid input, of any batch size, and may also be a dict of arguments by name. Arguments that
    are not tensors become constants. A nested argument gives inputs such as `obs_image` or `state_0`. Requests and
    results always lead with the batch, so an LSTM's state is (batch, layers, width) there.

    This and each swap compare the network with the module on three positions, and refuse it if they differ.
    """
    if not is_module(module):
        raise NetworkError(f"expected a torch.nn.Module, got {type(module).__name__}")
    if find_spec("onnxscript") is None:
        raise NetworkError("from_torch needs onnxscript, for PyTorch's exporter; install clpool's `torch` extra")
    from clpool.formats.torch.export import export_network

    return export_network(module, example, method, outputs)
