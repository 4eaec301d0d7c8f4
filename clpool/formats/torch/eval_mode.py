"""Runs a user's module in eval mode, and leaves it exactly as it was.

A deep copy would not do: many modules hold locks, optimisers or closures over their own layers.
"""

import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode

from clpool.errors import NetworkError
from clpool.formats.torch.arrays import CHECKSUM
from clpool.formats.torch.record import belongs_to_wrapper, unwrapped_names
from clpool.formats.torch.state import describe_attributes, held_objects, named_tensors, structure, submodules, wrapped

# These are read in eval mode too, but change no result there.
_IGNORED_ATTRIBUTES = frozenset({*vars(nn.Module()), "device", "momentum"})
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)

_one_at_a_time = threading.RLock()  # the exporter and `in_eval_mode` change global state while they run


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Those among the arguments or the results of one of PyTorch's functions."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class CopyOnUse(TorchFunctionMode):  # type: ignore[misc]
    """Gives each older tensor a copy of its values when it is first used, wherever it is held."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, torch.Tensor] = {}
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if id(tensor) not in self._seen and not nn.parameter.is_lazy(tensor):
                self._seen[id(tensor)] = tensor
                self._originals.append((tensor, original := tensor.data))
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = original.clone()
        result = function(*args, **(kwargs or {}))
        self._seen.update((id(tensor), tensor) for tensor in tensors_in(result))
        return result

    def restore(self) -> None:
        for tensor, original in self._originals:
            tensor.data = original


@contextmanager
def preserved(module: nn.Module) -> Iterator[CopyOnUse]:
    """Undoes what the block does to the module's attributes, containers and helper objects, and to random generators.

    Code that may write to the module's tensors must also run under the mode that this yields.
    """
    objects = [value for _, value in held_objects(module)]
    containers = [x for x in objects if isinstance(x, dict | list | set | deque)]
    containers += [vars(x) for x in objects if hasattr(x, "__dict__") and not isinstance(x, torch.Tensor)]
    saved = [(container, _contents(container)) for container in containers]
    gpus = {x.device for x in objects if isinstance(x, torch.Tensor) and x.is_cuda}
    copies = CopyOnUse()
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(gpus, device_type="cuda"):
            yield copies
    finally:
        copies.restore()
        for container, contents in saved:
            now = _contents(container)
            if len(now) != len(contents) or not all(map(operator.is_, now, contents)):
                _refill(container, contents)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[CopyOnUse]:
    """As `preserved`. In the block, the module is in eval mode, and is not compiled or spread over devices."""
    with _one_at_a_time, ExitStack() as stack:
        devices = {x.device.type for x in named_tensors(module).values()}  # refuses a lazy module, which a run changes
        copies = stack.enter_context(preserved(module))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device in filter(torch.amp.is_autocast_available, devices):
            stack.enter_context(torch.autocast(device, enabled=False))
        # These two branch on a tensor's values, which no export can, and change no result.
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        stack.callback(setattr, transformer, "_detect_is_causal_mask", transformer._detect_is_causal_mask)
        Distribution.set_default_validate_args(False)
        transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
        for layer in module.modules():
            if (inner := wrapped(layer)) is not None:
                vars(layer)["forward"] = inner.__call__
        with copies:
            module.eval()
        yield copies


def load_state(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    """As `module.load_state_dict`, whichever wrappers the state was taken through. The module must be preserved.

    It ends in training mode, so that the next eval() prepares its layers from the new state.
    """
    layout, own = structure(module), module.state_dict(keep_vars=True)

    def unwrapped(key: str) -> str:
        return next(unwrapped_names(key, layout), key)

    keys = {unwrapped(key): key for key in own}
    renamed = {keys.get(unwrapped(key), key): x for key, x in state.items() if not belongs_to_wrapper(key)}
    renamed |= {key: x for key, x in own.items() if belongs_to_wrapper(key)}
    try:
        module.load_state_dict(renamed, strict)
    except RuntimeError as error:
        raise NetworkError(f"the state does not fit the module: {' '.join(str(error).split())}") from None
    module.train()


def attributes_read(module: nn.Module, run: Callable[[], object]) -> dict[str, str]:
    """The plain attributes that `run` depends on. Those that it also writes are caches or counters, and are left out.

    An export turns them into constants. Any others, such as a count of training steps, may change between swaps.
    """
    seen: set[tuple[int, str]] = set()

    def watch(layer: nn.Module, name: str) -> Any:
        seen.add((id(layer), name))
        return object.__getattribute__(layer, name)

    before = {id(layer): dict(vars(layer)) for layer in module.modules()}
    with preserved(module) as copies:
        nn.Module.__getattribute__ = watch
        try:
            with copies:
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
    described = describe_attributes(module, read).items()
    return {name: value for name, value in described if value == after[name] and CHECKSUM not in value}
