"""The Ray Serve deployment, on a real cluster of two nodes."""

import asyncio
import contextlib
import importlib.util
import json
import os
import signal
import urllib.error
import urllib.request
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import clpool
from tests.engines.ray_cluster import eventually, two_nodes
from tests.manual import code_blocks
from tests.pool.helpers import stopped
from tests.runtimes import assert_close
from tests.serve.servers import ServerThread
from tests.waiting import alive

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra"),
    pytest.mark.filterwarnings("ignore"),  # Ray leaves files and processes to the garbage collector
]

OLD, NEW = "builtin:go5-1x8", "builtin:go5-2x8"
ROOM = 64
PLANES = clpool.load(OLD).sample_inputs(4 * ROOM)["planes"]
EXPECTED = {weights: clpool.load(weights).reference(PLANES) for weights in (OLD, NEW)}


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        yield cluster


def deployed(cluster, weights, replicas=2):
    from ray import serve

    # With the default timeout, a pool would replace a device that a test has stopped.
    cluster.deploy(weights, {"max_outstanding": ROOM, "batch_timeout": 600}, num_replicas=replicas)

    def running():
        found = cluster.replicas()  # which has a killed replica until its next health check
        return len(found) == replicas and all(alive(replica["pid"]) for replica in found) and found

    found = eventually(running)
    return serve.get_app_handle("clpool"), found


def check(answer, rows):
    assert_close(answer["outputs"], {name: y[rows] for name, y in EXPECTED[answer["weights"]].items()})
    return answer["weights"]


@contextlib.contextmanager
def under_load(handle):
    """Gives the list of the weights that have answered, and for each caller that list's length when it last asked.

    Every answer is checked, and none may be late.
    """
    from ray_serve import forward

    answered, asked_at, stopping = [], [0] * 8, []

    async def caller(first):
        for row in range(first, 100_000, 8):
            asked_at[first] = len(answered)
            rows = [row % len(PLANES), (7 * row + 1) % len(PLANES)]
            answered.append(check(await asyncio.wait_for(forward(handle, PLANES[rows]), 60), rows))
            if stopping:
                return
            await asyncio.sleep(0.02)

    async def callers():
        await asyncio.gather(*map(caller, range(8)))

    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(asyncio.run, callers())
        try:
            yield answered, asked_at
        finally:
            stopping.append(True)
            load.result()


def test_a_swap_and_a_killed_replica_under_load(cluster):
    handle, before = deployed(cluster, OLD)
    assert len({replica["node_id"] for replica in before}) == 2
    pids = {replica["pid"] for replica in before}

    with under_load(handle) as (answered, asked_at):
        eventually(lambda: len(answered) > 50)
        assert set(answered) == {OLD}

        assert {replica["pid"] for replica in deployed(cluster, NEW)[1]} == pids
        swapped = len(answered) + 8
        eventually(lambda: len(answered) > swapped + 50)

        with stopped(children(victim := pids.pop())):  # so that it dies with a request on it
            eventually(lambda: len(answered) > min(asked_at) + 100)
            os.kill(victim, signal.SIGKILL)
        (newcomer,) = eventually(lambda: {replica["pid"] for replica in cluster.replicas()} - pids - {victim})

        os.kill(pids.pop(), signal.SIGKILL)  # now only the replica that started after the swap can answer
        alone = len(answered)
        eventually(lambda: len(answered) > alone + 50)
        os.kill(newcomer, 0)
    assert set(answered[swapped:]) == {NEW}


def post(cluster, body):
    request = urllib.request.Request(f"http://127.0.0.1:{cluster.http_port}/", body)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read()


def test_requests_large_and_wrong_by_handle_and_by_http(cluster):
    handle, _ = deployed(cluster, NEW)
    check(handle.forward.remote(PLANES).result(timeout_s=60), slice(None))
    assert list(handle.forward.remote(PLANES[0], outputs="value").result(timeout_s=60)["outputs"]) == ["value"]
    with pytest.raises(clpool.RequestError, match=r"18, 5, 5"):
        handle.forward.remote(PLANES[:, :3]).result(timeout_s=60)

    status, body = post(cluster, json.dumps({"planes": PLANES[:2].tolist()}).encode())
    answer = json.loads(body)
    assert status == 200
    check(answer | {"outputs": {name: np.array(y) for name, y in answer["outputs"].items()}}, slice(2))
    for body, cause in [(b'{"board": [1]}', b"planes"), (b"{", b"Expecting")]:
        status, body = post(cluster, body)
        assert (status, cause in body) == (400, True)


def test_the_manuals_program(cluster, capsys):
    deployed(cluster, NEW)
    (program,) = code_blocks("deploy.md")
    exec(program.replace("112, 8, 8", "18, 5, 5"), {})
    assert f"(32, 26) {NEW}" in capsys.readouterr().out


def test_a_full_pool_is_rays_backpressure(cluster):
    from ray.serve.exceptions import BackPressureError

    handle, (replica,) = deployed(cluster, NEW, replicas=1)
    one_position = json.dumps({"planes": PLANES[0].tolist()}).encode()
    with ThreadPoolExecutor(2) as threads:
        with stopped(children(replica["pid"])):
            # There is room for either of these. Only the other's refusal shows that it has arrived and fills the pool.
            calls = [threads.submit(handle.forward.remote(PLANES[:ROOM]).result, timeout_s=120) for _ in range(2)]
            (refused,), (admitted,) = wait(calls, return_when=FIRST_COMPLETED)
            assert isinstance(refused.exception(), BackPressureError)
            assert post(cluster, one_position)[0] == 503
        check(admitted.result(), slice(ROOM))
    assert post(cluster, one_position)[0] == 200


def children(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread that has just ended
            found += map(int, path.read_text().split())
    return found


def test_an_assigned_gpu_that_opencl_cannot_see_is_an_error(cluster):
    import ray
    from ray_serve import assigned_devices

    if any(device.type == "gpu" for device in clpool.devices()):
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(clpool.DeviceError, match=r"Ray assigned the GPUs \['0'\]"):
        ray.get(ray.remote(num_cpus=0, num_gpus=1)(assigned_devices).remote(), timeout=60)


def test_a_replica_takes_the_gpu_that_ray_assigned(cluster):
    import ray
    from ray import serve
    from ray_serve import assigned_devices

    if not any(device.type == "gpu" for device in clpool.devices()):
        pytest.skip("needs a GPU")
    asked = [ray.remote(num_cpus=0, num_gpus=gpus)(assigned_devices).remote() for gpus in (0, 1)]
    assert ray.get(asked, timeout=60) == ["cpu", [0]]

    # A CPU has no tensor cores, so these kernels would keep a replica there from starting.
    kernels = "nvidia" if "NVIDIA" in clpool.devices()[0].platform else "auto"
    cluster.deploy(NEW, {"kernels": kernels}, num_replicas=1, ray_actor_options={"num_cpus": 1, "num_gpus": 1})
    eventually(lambda: len(cluster.replicas()) == 1)
    answer = serve.get_app_handle("clpool").forward.remote(PLANES).result(timeout_s=60)
    assert_close(answer["outputs"], EXPECTED[NEW], "fp16")


@pytest.mark.parametrize(
    ("mask", "expected"), [("CUDA_VISIBLE_DEVICES", [0]), ("HIP_VISIBLE_DEVICES", [1]), ("ZE_AFFINITY_MASK", [2])]
)
def test_only_the_assigned_vendors_gpu_is_taken(cluster, monkeypatch, mask, expected):
    import ray
    import ray_serve

    platforms = ["NVIDIA CUDA", "AMD Accelerated Parallel Processing", "Intel(R) OpenCL Graphics", "Intel(R) OpenCL"]
    found = [SimpleNamespace(index=i, type="gpu" if i < 3 else "cpu", platform=p) for i, p in enumerate(platforms)]
    monkeypatch.setattr(clpool, "devices", lambda: found)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_accelerator_ids=lambda: {"GPU": ["3"]}))
    with mock.patch.dict(os.environ, dict.fromkeys(ray_serve.GPU_MASKS, "") | {mask: "3"}):
        assert ray_serve.assigned_devices() == expected


def test_a_replica_may_use_a_server(cluster):
    from ray import serve

    with ServerThread(OLD, allow_swap=True) as server:
        cluster.deploy(NEW, {"connect": server.address}, num_replicas=1)
        eventually(lambda: len(cluster.replicas()) == 1)
        assert check(serve.get_app_handle("clpool").forward.remote(PLANES[:3]).result(timeout_s=60), slice(3)) == NEW
        assert server.statistics().rows == 3


def test_a_ray_actor_calls_a_shared_module_and_gets_its_new_weights(cluster):
    import ray

    torch = pytest.importorskip("torch")

    @ray.remote(num_cpus=0)
    class Actor:
        def __init__(self, model):
            self.model = model

        def play(self, boards):
            return self.model(boards)

    module, boards = torch.nn.Linear(9, 4).requires_grad_(False), torch.eye(9)
    with clpool.SharedModule(module, boards, precision="fp32") as model:
        actor = Actor.remote(model)
        for _ in range(2):
            torch.testing.assert_close(ray.get(actor.play.remote(boards), timeout=120), module(boards))
            module.weight *= 2
            model.load_state_dict(module.state_dict())
        ray.kill(actor)
