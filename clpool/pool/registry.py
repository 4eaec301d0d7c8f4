"""A pool's networks by name and version. A new one serves only once the devices have loaded and checked it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping

import trio

from clpool.api.options import bad_name, unknown_network
from clpool.api.sources import Source, Weights, is_weights, successor, to_network
from clpool.errors import DeviceError, NetworkError, PoolClosed, RequestError, os_errors_as
from clpool.ipc.subprocess import pack, unpack
from clpool.log import log
from clpool.pool.dispatcher import Dispatcher
from clpool.pool.model import Model
from clpool.pool.precision import PrecisionPolicy
from clpool.pool.settings import Settings
from clpool.pool.supervisor import Supervisor
from clpool.protocol.transfer import digest

_MUCH_FASTER = 2


class Registry:
    def __init__(self, dispatcher: Dispatcher, settings: Settings) -> None:
        self.current: dict[str, Model] = {}
        self.only: Model | None = None
        """The newest version, while there is just one network."""
        self.changing = trio.Lock()
        """Held over each add, swap and removal, so that they take effect in the order asked."""
        self.any_device = False
        """Whether a network may do without some of the devices."""
        self.fall_back: Callable[[], object] | None = None
        """Puts the CPU in service, for a network that every GPU has refused."""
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

    async def install(self, sources: Mapping[str, Source | Weights], *, opening: bool = False) -> None:
        """Load, check, then switch, for all of `sources` or none.

        When `opening`, every device is waited for; later, not one that is restarting. Under devices="auto", those
        that fail are left out as long as one does not, and after the opening only one of the fastest is waited for.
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
                await trio.to_thread.run_sync(model.share_weights)
            while not self._settled(models, opening):
                await dispatcher.changed.wait()
        except BaseException:
            for model in models:
                dispatcher.unload(model)
            raise
        for model in models:
            self._versions[model.name] += 1
            model.version = self._versions[model.name]
            self._leave_out_devices(model, opening)
            old, self.current[model.name] = self.current.get(model.name), model
            if old is not None:
                self._retire(old)
            log().info("network_serving", network=model.name, version=model.version, source=model.network.description)
        self._note_change()

    def _prepare(self, name: str, source: Source | Weights) -> Model:
        old = self.current.get(name)
        if old and old.shares_weights and is_weights(source):  # the arrays go straight into shared memory
            with contextlib.ExitStack() as undo:
                packed = undo.enter_context(pack(old.network._with_weights(source, copies=False)))
                network = unpack(packed.fileno())
                undo.pop_all()
        else:
            packed = pack(network := successor(source, old.network) if old else to_network(source))
        model = Model(name, network, packed, PrecisionPolicy(self._settings.quarantine_time))
        if old:
            model.warnings = old.warnings
        return model

    def _settled(self, models: list[Model], opening: bool) -> bool:
        """Whether the models can start to serve. Raises if they never will."""
        dispatcher = self._dispatcher
        if dispatcher.closing:
            raise PoolClosed("the pool closed before the network was loaded")
        refusals = {device: model.refusals[device] for model in models for device in model.refusals}
        if refusals and not self.any_device:
            raise next(iter(refusals.values()))
        left = [device for device in dispatcher.devices if device.state != "quarantined" and device not in refusals]
        if not left:
            error = next(iter(refusals.values())) if refusals else dispatcher.no_device()
            if isinstance(error, NetworkError) or self.fall_back is None:
                raise error
            fall_back, self.fall_back = self.fall_back, None
            log().warning("falling_back_to_cpu", reason=str(error))
            fall_back()
            return False
        if opening and not self.any_device and (failed := next((d for d in dispatcher.devices if d not in left), None)):
            raise DeviceError(f"device {failed.info} was asked for, but {failed.last_fault}")
        if models:
            loaded = [device for device in left if all(model in device.instances for model in models)]
        else:
            loaded = [device for device in left if device.state == "ready"]
        awaited = [device for device in left if device not in loaded and (opening or device.state == "ready")]
        if self.any_device and not opening:
            awaited = [device for device in awaited if all(self._much_faster(device, other) for other in loaded)]
        return bool(loaded) and not awaited

    def _much_faster(self, device: Supervisor, other: Supervisor) -> bool:
        """Going by a network that both run."""
        for model in self.current.values():
            if device in model.costs and other in model.costs:
                rows = model.costs[device].max_batch
                return _MUCH_FASTER * model.costs[device].seconds(rows) < model.costs[other].seconds(rows)
        return False

    def _leave_out_devices(self, model: Model, opening: bool) -> None:
        """Those that have not loaded a model that now serves."""
        for device in self._dispatcher.devices:
            if (error := model.refusals.get(device)) is not None and opening:
                del model.refusals[device]
                device.quarantine(str(error))
            elif error is not None:
                model.warn_once("network_limited", str(error), device=str(device.info))
            elif self.any_device and not opening and model not in device.instances:
                model.optional.add(device)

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
