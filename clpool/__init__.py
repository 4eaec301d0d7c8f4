"""A batching neural-network evaluator for game-search engines, on any OpenCL device."""

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from clpool.errors import DeadlineExceeded, DeviceError, Error, NetworkError, PoolClosed, PoolFull, RequestError

if TYPE_CHECKING:
    from clpool.api.result import Result
    from clpool.api.ticket import Ticket
    from clpool.client.blocking import BlockingClient
    from clpool.client.client import connect
    from clpool.device.discovery import DeviceInfo, devices
    from clpool.formats import load
    from clpool.formats.torch import from_torch
    from clpool.ipc.subprocess import freeze_support
    from clpool.network.builder import Builder
    from clpool.network.graph import TensorSpec
    from clpool.network.network import Network
    from clpool.pool.blocking import BlockingPool
    from clpool.pool.opening import open_pool
    from clpool.pool.pool import Pool
    from clpool.serve.spawn import start_server
    from clpool.training.module import SharedModule

__version__ = "0.2.0"

# In a checkout, kernels/, config/ and clients/ lie beside this package, not inside it as they do once installed.
# Adding the checkout to __path__ would make the package its own subpackage, in which tools that list modules get lost.
if not os.path.isdir(os.path.join(__path__[0], "kernels")):
    for _name in ("clients", "config", "kernels"):
        _file = os.path.join(os.path.dirname(__path__[0]), _name, "__init__.py")
        if (_spec := importlib.util.spec_from_file_location(f"clpool.{_name}", _file)) and _spec.loader:
            sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
            _spec.loader.exec_module(sys.modules[_spec.name])

__all__ = [
    "BlockingClient",
    "BlockingPool",
    "Builder",
    "DeadlineExceeded",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "Network",
    "NetworkError",
    "Pool",
    "PoolClosed",
    "PoolFull",
    "RequestError",
    "Result",
    "SharedModule",
    "TensorSpec",
    "Ticket",
    "connect",
    "devices",
    "freeze_support",
    "from_torch",
    "load",
    "open_pool",
    "start_server",
]

# Imported on first use: every device process runs this file, and should start without trio or the readers.
_HOMES = {
    "BlockingClient": "client.blocking",
    "BlockingPool": "pool.blocking",
    "Builder": "network.builder",
    "DeviceInfo": "device.discovery",
    "Network": "network.network",
    "Pool": "pool.pool",
    "Result": "api.result",
    "SharedModule": "training.module",
    "TensorSpec": "network.graph",
    "Ticket": "api.ticket",
    "connect": "client.client",
    "devices": "device.discovery",
    "freeze_support": "ipc.subprocess",
    "from_torch": "formats.torch",
    "load": "formats",
    "open_pool": "pool.opening",
    "start_server": "serve.spawn",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'clpool' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"clpool.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
