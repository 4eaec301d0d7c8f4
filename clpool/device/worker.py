"""A device process. Its main thread obeys the control channel, while queue threads go on serving."""

import contextlib
import ctypes
import gc
import importlib
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clpool.device.arenas import Arenas
from clpool.device.audit import Auditor
from clpool.device.disk import isolate_pocl
from clpool.device.loader import Loader
from clpool.device.messages import Connect, Load, Ready, Refused, SelfTest, SelfTested, Start, Unload
from clpool.device.queues import Meter, Queue, multiplex
from clpool.device.reference import ReferenceProcesses
from clpool.errors import DeviceError, Error, NetworkError
from clpool.ipc import opencl, system
from clpool.ipc.subprocess import ControlChannel, unpack

# A load or an audit is Python code that would otherwise keep a queue from the GIL for 5 ms at a time.
_SWITCH_SECONDS = 200e-6


def main(channel: ControlChannel) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    _or_exit(lambda: _Process(channel).obey())


def main_with_opencl(channel: ControlChannel) -> None:
    """For a process started ahead of the choice of its device: it loads the drivers while it has nothing to do."""
    with contextlib.suppress(Exception):  # the enumeration meets the same trouble, and reports it
        import pyopencl

        isolate_pocl()
        with ThreadPoolExecutor(1) as beside:
            beside.submit(importlib.import_module, "clpool.device.runtime")
            # Unlike `get_platforms`, this releases the GIL.
            opencl.loader(pyopencl._cl.__file__).clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))
            pyopencl.get_platforms()
    main(channel)


def _or_exit(function: Callable[[], None]) -> None:
    """After a driver error nothing in the process can be trusted, or even freed: it ends, and the pool replaces it."""
    try:
        with np.errstate(all="ignore"):
            function()
        return
    except (EOFError, ConnectionError):
        pass
    except Error as error:
        print(error, file=sys.stderr, flush=True)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _start_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=_or_exit, args=(function,), daemon=True).start()


class _Process:
    def __init__(self, channel: ControlChannel) -> None:
        start: Start = channel.receive()
        self._channel = channel
        backend, out_of_memory = start.opener(start.device)
        queues, spare = (backend.default_queues, backend.spare_queues) if start.queues == "auto" else (start.queues, 0)
        self._multiplexes = start.device.type in ("gpu", "accelerator")
        self._loader = Loader(backend, out_of_memory, queues, channel.send, spare)
        self._references = ReferenceProcesses()
        self._instances = self._loader.instances
        self._auditor = Auditor(start.audit_interval, self._instances, channel.send)
        self._arenas = Arenas(backend, out_of_memory)
        gc.freeze()  # a collection that went through all the modules would stop the queues for tens of milliseconds
        _start_thread(self._arenas.pin_forever)
        _start_thread(self._loader.upgrade_forever)
        _start_thread(self._auditor.run)
        channel.send((queues, spare))

    def obey(self) -> None:
        while True:
            command, files = self._channel.receive_with_files()
            reply: Ready | Refused | SelfTested | None = None
            match command:
                case Connect():
                    self._serve([socket.socket(fileno=file) for file in files])
                case Load():
                    reply = self._load(command, *files)
                case Unload(key):
                    self._loader.unload(key)
                case SelfTest(key):
                    reply = SelfTested(self._instances[key].self_test())
            self._channel.send(reply)
            if isinstance(command, Load):
                self._loader.start_upgrade(command.key)
            if isinstance(command, Load | Unload):
                system.trim_heap()

    def _serve(self, connections: list[socket.socket]) -> None:
        meter, arenas, channel = Meter(), self._arenas, ControlChannel(connections.pop())
        channel.socket.setblocking(True)
        _start_thread(lambda: arenas.listen(channel))
        queues = [Queue(i, end, self._instances, arenas, meter, self._auditor) for i, end in enumerate(connections)]
        if self._multiplexes:
            _start_thread(lambda: multiplex(queues, meter))
        else:
            for queue in queues:
                _start_thread(queue.run)

    def _load(self, command: Load, packed: int) -> Ready | Refused:
        try:
            network = unpack(packed)
            return self._loader.load(command, network, self._references.reference(network, packed))
        except (DeviceError, NetworkError) as error:
            return Refused(str(error), isinstance(error, NetworkError))
        finally:
            os.close(packed)
