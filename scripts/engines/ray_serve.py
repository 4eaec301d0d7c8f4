"""A Ray Serve deployment of a pool: `serve deploy ray_serve.yaml`. It needs the `ray` extra, and `cpu` for a CPU.

Ray places the replicas, routes to them and replaces them. It also hands its `user_config` to each one, now or when it
starts, so changing the weights there is a swap on the whole cluster.

- A full pool raises Ray's BackPressureError, which is 503 over HTTP.
- `answer["weights"]` names the file that computed the answer, so give each new network a new file name.
- A replica that is given a bad file is lost until you deploy a good one, so try a file with `clpool check` first.
- Ray fails the requests on a replica that dies. `forward` sends them again, up to three times, but an HTTP client must
  retry by itself.
- A replica that has no working device fails its health check. One with `num_gpus: 1` refuses to start unless OpenCL
  shows exactly the GPU that Ray assigned to it.
"""

import asyncio
import contextlib
import os
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import BackPressureError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import JSONResponse

import clpool

GPU_MASKS = {"CUDA_VISIBLE_DEVICES": "NVIDIA", "HIP_VISIBLE_DEVICES": "AMD", "ZE_AFFINITY_MASK": "Intel"}
"""Ray sets one of these, which hides that vendor's other GPUs."""


def assigned_devices() -> list[int] | str:
    """The GPUs that Ray gave this replica. With none it takes the CPU, since the node's GPUs are for others."""
    if not (assigned := ray.get_runtime_context().get_accelerator_ids().get("GPU")):
        return "cpu"
    vendors = [vendor for variable, vendor in GPU_MASKS.items() if os.environ.get(variable)]
    gpus = [d for d in clpool.devices() if d.type == "gpu" and any(vendor in d.platform for vendor in vendors)]
    if len(gpus) != len(assigned):
        raise clpool.DeviceError(f"Ray assigned the GPUs {assigned}, but OpenCL shows {[str(gpu) for gpu in gpus]}")
    return [gpu.index for gpu in gpus]


@serve.deployment
class Evaluator:
    def __init__(self, connect: str | None = None, **settings: Any) -> None:
        self.settings = settings
        self.pool: clpool.BlockingPool | clpool.BlockingClient | None = None
        if connect:
            self.pool = clpool.BlockingClient(connect, **settings)
        self.newest: str | None = None
        self.sources: dict[int, str] = {}
        """Each replica counts versions for itself, so answers name their weights by the file."""

    async def reconfigure(self, config: dict[str, str]) -> None:
        if (weights := config["weights"]) == self.newest:
            return
        self.newest = weights
        if self.pool is None:
            settings = {"devices": assigned_devices(), **self.settings}
            self.pool, version = await asyncio.to_thread(clpool.BlockingPool, weights, **settings), 1
        else:
            version = await asyncio.to_thread(self.pool.swap, weights)
        self.sources[version] = weights

    async def forward(self, inputs: Any, **options: Any) -> dict[str, Any]:
        """As a pool's, but it returns {"outputs": arrays by name, "weights": the file that computed them}."""
        try:
            future = self.pool.submit_nowait(inputs, **options)
        except clpool.PoolFull:
            if self.pool.outstanding:
                raise BackPressureError(self.pool.outstanding, self.pool.max_outstanding) from None
            future = await asyncio.to_thread(self.pool.submit, inputs, **options)  # too large to be admitted whole
        result = await asyncio.wrap_future(future)
        return {"outputs": dict(result), "weights": self.sources.get(result.version, self.newest)}

    async def __call__(self, request: Request) -> JSONResponse:
        """The same over HTTP, in JSON: {input name: nested lists}."""
        try:
            answer = await self.forward(await request.json())
        except (clpool.RequestError, ValueError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)
        return JSONResponse(answer | {"outputs": {name: array.tolist() for name, array in answer["outputs"].items()}})

    async def check_health(self) -> None:
        """The pool restarts its own devices. Once it has given up on them all, Ray replaces the replica."""
        if self.pool is None:
            raise clpool.RequestError("expected weights in user_config, or connect in args")
        workers = (await asyncio.to_thread(self.pool.statistics)).workers
        if all(worker.state == "quarantined" for worker in workers):
            raise clpool.DeviceError(f"no device is left: {workers[0].last_fault}")

    def __del__(self) -> None:
        if getattr(self, "pool", None):
            self.pool.close()


def application(args: dict[str, Any]) -> serve.Application:
    """`args` are the pool's settings, or `connect` with the address of a `clpool serve`, and the client's options."""
    return Evaluator.bind(**args)


async def forward(handle: DeploymentHandle, inputs: Any, **options: Any) -> dict[str, Any]:
    """For callers. Ray fails the requests that were on a replica when it died; they are safe to send again."""
    for _ in range(3):
        with contextlib.suppress(ray.exceptions.RayActorError):
            return await handle.forward.remote(inputs, **options)
    return await handle.forward.remote(inputs, **options)
