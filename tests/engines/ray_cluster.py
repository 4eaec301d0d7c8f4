"""A Ray cluster of two nodes on loopback, and the application of ray_serve.yaml on it."""

import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from tests.engines.scripts import ENGINES
from tests.waiting import wait_until

eventually = partial(wait_until, interval=0.1)  # each look at a cluster is a remote call


def free_port():
    """Below the ports that the system hands out, one of which a Ray worker could get before this is used."""
    for port in random.sample(range(20_000, 32_768), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


class TwoNodes:
    def __init__(self, folder, dashboard):
        self.folder, self.dashboard, self.http_port = folder, dashboard, free_port()

    def deploy(self, weights, args=None, **deployment):
        """As a user does: edit the shipped file, and run `serve deploy`."""
        import yaml

        config = yaml.safe_load((ENGINES / "ray_serve.yaml").read_text())
        config |= {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": self.http_port}}
        (application,) = config["applications"]
        application["args"] = args or application["args"]
        application["deployments"][0] |= {"user_config": weights and {"weights": str(weights)}, **deployment}
        (path := self.folder / "serve.yaml").write_text(yaml.safe_dump(config))
        serve = Path(sys.executable).with_name("serve")
        subprocess.run([serve, "deploy", path, "--address", self.dashboard], check=True, timeout=120)

    def application(self):
        from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

        return ServeSubmissionClient(self.dashboard).get_serve_details()["applications"]["clpool"]

    def replicas(self):
        """Those that are running, once the application is as it was last deployed."""
        application = self.application()
        assert application["status"] != "DEPLOY_FAILED", application
        found = application["deployments"]["Evaluator"]["replicas"] if application["status"] == "RUNNING" else []
        return [replica for replica in found if replica["state"] == "RUNNING"]


@contextlib.contextmanager
def two_nodes():
    import platformdirs

    with tempfile.TemporaryDirectory() as name:  # Ray's sockets need a short path
        folder = Path(name)
        # Even with usage reports off, Ray's dashboard says so to its makers, and asks the clouds' metadata services
        # which cloud this is unless the home folder has this file. Both are stopped: nothing may leave loopback.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "CLPOOL_CACHE": os.environ.get("CLPOOL_CACHE") or platformdirs.user_cache_dir("clpool"),
            "XDG_CACHE_HOME": platformdirs.user_cache_dir(),
            "HOME": name,
            "RAY_TMPDIR": name,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the nodes' address, on Linux too
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # on a busy machine, Ray would kill a proxy as it starts
            "PYTHONPATH": os.pathsep.join([str(ENGINES), *filter(None, [os.environ.get("PYTHONPATH")])]),
        }
        with mock.patch.dict(os.environ, environment):
            import ray
            from ray.cluster_utils import Cluster

            assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "ray was imported before its environment was set"
            cluster, port = Cluster(), free_port()
            node = {"num_cpus": 1, "object_store_memory": 100 << 20, "dashboard_agent_listen_port": 0}
            try:
                cluster.add_node(**node, num_gpus=0, include_dashboard=True, dashboard_port=port)
                cluster.add_node(**node, num_gpus=1)  # whether or not the machine has one
                ray.init(cluster.address, log_to_driver=False)
                yield TwoNodes(folder, f"http://127.0.0.1:{port}")
            finally:
                ray.shutdown()
                cluster.shutdown()
