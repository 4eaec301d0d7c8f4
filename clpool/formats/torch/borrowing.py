"""Runs a user's module in eval mode without leaving a trace in it, and finds which of its attributes a run reads."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from clpool.formats.torch.state import describe_attributes, submodules

# These are read in eval mode too, but change no result there.
_IGNORED_ATTRIBUTES = frozenset({*vars(nn.Module()), "device", "momentum"})
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """In the block, the module is in eval mode, is not compiled or spread over devices, and has copies of its buffers.

    A deep copy would not do: many modules hold locks, optimisers or closures over their own layers.
    """
    saved = [(layer, dict(vars(layer))) for layer in module.modules()]
    validates, detect_causal_mask = Distribution._validate_args, transformer._detect_is_causal_mask
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            copies = {id(buffer): buffer.clone() for buffer in module.buffers()}
            for layer, attributes in saved:
                vars(layer).update({k: v.copy() for k, v in attributes.items() if type(v) in (list, dict, OrderedDict)})
                layer._buffers.update({name: copies[id(x)] for name, x in layer._buffers.items() if x is not None})
                if isinstance(layer, nn.DataParallel):
                    layer.device_ids = []
            module.eval()
            # These two branch on a tensor's values, which no export can, and change no result.
            Distribution.set_default_validate_args(False)
            transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
            yield
    finally:
        Distribution.set_default_validate_args(validates)
        transformer._detect_is_causal_mask = detect_causal_mask
        for layer, attributes in saved:
            vars(layer).clear()
            vars(layer).update(attributes)


def attributes_read(module: nn.Module, run: Callable[[], object]) -> set[str]:
    """The plain attributes that `run` depends on. Those that it also writes are caches or counters, and are left out.

    An export turns them into constants. Any others, such as a count of training steps, may change between swaps.
    """
    seen: set[tuple[int, str]] = set()

    def watch(layer: nn.Module, name: str) -> Any:
        seen.add((id(layer), name))
        return object.__getattribute__(layer, name)

    with borrowed(module):
        before = {id(layer): dict(vars(layer)) for layer in module.modules()}
        nn.Module.__getattribute__ = watch
        try:
            run()
        finally:
            del nn.Module.__getattribute__
        read = {
            prefix + name
            for prefix, layer in submodules(module)
            for name, value in vars(layer).items()
            if (id(layer), name) in seen and before.get(id(layer), {}).get(name) is value
            if name not in _IGNORED_ATTRIBUTES and not isinstance(layer, _DROPOUTS)
        }
        after = describe_attributes(module, read)
    return {name for name, value in describe_attributes(module, read).items() if value == after[name]}


def outside_parameters(module: nn.Module, run: Callable[[], object]) -> list[list[int]]:
    """The shapes of the trainable parameters that `run` uses and the module does not own. No swap can reach them."""
    used: dict[int, nn.Parameter] = {}

    class Watch(TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            used.update({id(x): x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, nn.Parameter)})
            return function(*args, **(kwargs or {}))

    with borrowed(module), Watch():
        run()
    own = set(map(id, module.parameters()))
    return [list(x.shape) for key, x in used.items() if x.requires_grad and key not in own]
