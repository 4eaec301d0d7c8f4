"""A pool's networks by name and version. A new one serves only once the devices have loaded and checked it."""

from collections import Counter
from collections.abc import Mapping

import trio

from clpool.api.options import bad_name, unknown_network
from clpool.api.sources import Source, Weights, successor, to_network
from clpool.errors import DeviceError, PoolClosed, RequestError, os_errors_as
from clpool.ipc.child import pack
from clpool.log import log
from clpool.pool.dispatcher import Dispatcher
from clpool.pool.model import Model
from clpool.pool.precision import PrecisionPolicy
from clpool.pool.settings import Settings
from clpool.protocol.transfer import digest


class Registry:
    def __init__(self, dispatcher: Dispatcher, settings: Settings) -> None:
        self.current: dict[str, Model] = {}
        self.only: Model | None = None
        """The newest version, while there is just one network."""
        self.changing = trio.Lock()
        """Held over each add, swap and removal, so that they take effect in the order asked."""
        self._dispatcher = dispatcher
        self._settings = settings
        self._versions: Counter[str] = Counter()

    def find(self, name: str | None, version: int | None = None) -> Model:
        if version is not None:
            return self._find_version(name, version)
        if name is None and self.only is not None:
            return self.only
        if isinstance(name, str) and name in self.current:
            return self.current[name]
        raise unknown_network(name, self.current)

    def _find_version(self, name: str | None, version: int) -> Model:
        """A pinned version outlives the removal of its network."""
        loaded = [model for model in self._dispatcher.models if model.version]
        if name is None:
            names = self.current.keys() | {model.name for model in loaded if model.version == version}
            if len(names) != 1:
                raise unknown_network(None, sorted(names))
            (name,) = names
        if not (loaded := [model for model in loaded if model.name == name]):
            raise unknown_network(name, self.current)
        if found := next((model for model in loaded if model.version == version), None):
            return found
        raise RequestError(
            f"expected a loaded version of {name!r}, one of {[model.version for model in loaded]}, got {version!r};"
            " a replaced version stays only while it is pinned"
        )

    async def swap(self, sources: Mapping[str | None, Source | Weights] | Mapping[str, Source | Weights]) -> int:
        """The networks change together. Returns the first one's new version."""
        async with self.changing:
            named = {self.find(name).name: source for name, source in sources.items()}
            await self.install(named)
            return self.current[next(iter(named))].version

    async def install(
        self, sources: Mapping[str, Source | Weights], *, opening: bool = False, any_device: bool = False
    ) -> None:
        """Load, check, then switch, for all of `sources` or none.

        When `opening`, every device is waited for; later, not one that is restarting. With `any_device`, devices
        that fail are set aside as long as one does not.
        """
        dispatcher = self._dispatcher
        models: list[Model] = []
        try:
            for name, source in sources.items():
                if not isinstance(name, str) or not name:
                    raise bad_name(name)
                with os_errors_as(DeviceError, f"cannot pass network {name!r} to the devices"):
                    models.append(await trio.to_thread.run_sync(self._prepare, name, source))
                dispatcher.models.append(models[-1])
            for device in dispatcher.devices:
                device.notify()
            for model in models:  # while the devices load it
                model.digest = await trio.to_thread.run_sync(digest, model.network)
            while not self._settled(models, opening, any_device):
                await dispatcher.changed.wait()
        except BaseException:
            for model in models:
                dispatcher.unload(model)
            raise
        for model in models:
            self._versions[model.name] += 1
            model.version = self._versions[model.name]
            model.refusals.clear()
            old, self.current[model.name] = self.current.get(model.name), model
            if old is not None:
                self._retire(old)
            log().info("network_serving", network=model.name, version=model.version, source=model.network.description)
        self._note_change()

    def _prepare(self, name: str, source: Source | Weights) -> Model:
        network = successor(source, self.current[name].network) if name in self.current else to_network(source)
        model = Model(name, network, pack(network), PrecisionPolicy(self._settings.quarantine_time))
        if name in self.current:
            model.warnings = self.current[name].warnings
        return model

    def _settled(self, models: list[Model], opening: bool, any_device: bool) -> bool:
        """Whether the models can start to serve. Raises if they never will."""
        dispatcher = self._dispatcher
        if dispatcher.closing:
            raise PoolClosed("the pool closed before the network was loaded")
        refusals = {device: model.refusals[device] for model in models for device in model.refusals}
        if refusals and not any_device:
            raise next(iter(refusals.values()))
        left = [device for device in dispatcher.devices if device.state != "quarantined" and device not in refusals]
        if not left:
            raise next(iter(refusals.values())) if refusals else dispatcher.no_device()
        if opening and not any_device and (failed := next((d for d in dispatcher.devices if d not in left), None)):
            raise DeviceError(f"device {failed.info} was asked for, but {failed.last_fault}")
        missing = [device for device in left if any(model not in device.instances for model in models)]
        if not models:
            missing = [device for device in left if device.state != "ready"]
        if len(missing) == len(left) or any(opening or device.state == "ready" for device in missing):
            return False
        for device in dispatcher.devices:
            if device in refusals:
                device.quarantine(str(refusals[device]))
        return True

    def remove(self, name: str) -> None:
        self._retire(self.current.pop(self.find(name).name))
        self._note_change()

    def _note_change(self) -> None:
        self.only = next(iter(self.current.values())) if len(self.current) == 1 else None
        self._dispatcher.device_changed()

    def _retire(self, model: Model) -> None:
        model.replaced = True
        if not model.users:
            self._dispatcher.unload(model)
