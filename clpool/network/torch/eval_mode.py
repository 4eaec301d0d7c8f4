"""Prepares a replica of a user's module for inference, and finds which of its attributes a run reads."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution
from torch.nn.modules import transformer

from clpool.errors import NetworkError
from clpool.network.torch.record import belongs_to_wrapper, unwrapped_names
from clpool.network.torch.replica import replica
from clpool.network.torch.state import named_tensors, structure, submodules, wrapped

# These are read in eval mode too, but change no result there.
_IGNORED_ATTRIBUTES = frozenset({*vars(nn.Module()), "device", "momentum"})
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)

_one_at_a_time = threading.RLock()  # the exporter and `in_eval_mode` change global state while they run


@contextmanager
def in_eval_mode(original: nn.Module) -> Iterator[nn.Module]:
    """A replica that is in eval mode, and is not compiled or spread over devices."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in original.modules()):
        raise NetworkError("PyTorch's exporter does not take TorchScript; pass the module as it was before torch.jit")
    with _one_at_a_time, ExitStack() as stack:
        devices = {x.device.type for x in named_tensors(original).values()}  # which refuses a lazy module
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # the exporter's, and cuDNN's about copies
        module, copies = stack.enter_context(replica(original))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device in filter(torch.amp.is_autocast_available, devices):
            stack.enter_context(torch.autocast(device, enabled=False))
        # These two branch on a tensor's values, which no export can, and change no result.
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        stack.callback(setattr, transformer, "_detect_is_causal_mask", transformer._detect_is_causal_mask)
        Distribution.set_default_validate_args(False)
        transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
        for layer in module.modules():
            vars(layer).pop("_compiled_call_impl", None)
            if (inner := wrapped(layer)) is not None:
                vars(layer)["forward"] = inner.__call__
        with copies:
            module.eval()
        yield module


def load_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """As `load_state_dict` of a replica, whichever wrappers the state was taken through.

    It ends in training mode, so that the next eval() prepares its layers from the new state.
    """
    layout, own = structure(module), module.state_dict(keep_vars=True)

    def unwrapped(key: str) -> str:
        return next(unwrapped_names(key, layout), key)

    keys = {unwrapped(key): key for key in own}
    renamed = {keys.get(unwrapped(key), key): x for key, x in state.items() if not belongs_to_wrapper(key)}
    renamed |= {key: x for key, x in own.items() if belongs_to_wrapper(key)}
    try:
        module.load_state_dict(renamed)
    except RuntimeError as error:
        raise NetworkError(f"the state does not fit the module: {' '.join(str(error).split())}") from None
    module.train()


def attributes_read(module: nn.Module, run: Callable[[], object]) -> set[str]:
    """The plain attributes that `run` depends on. Those that it also sets are caches or counters, and are left out.

    An export turns them into constants. Any others, such as a count of training steps, may change between swaps.
    """
    seen: set[tuple[int, str]] = set()

    def watch(layer: nn.Module, name: str) -> Any:
        seen.add((id(layer), name))
        return object.__getattribute__(layer, name)

    before = {id(layer): dict(vars(layer)) for layer in module.modules()}
    nn.Module.__getattribute__ = watch
    try:
        run()
    finally:
        del nn.Module.__getattribute__
    return {
        prefix + name
        for prefix, layer in submodules(module)
        for name, value in vars(layer).items()
        if (id(layer), name) in seen and before.get(id(layer), {}).get(name) is value
        if name not in _IGNORED_ATTRIBUTES and not isinstance(layer, _DROPOUTS)
    }
