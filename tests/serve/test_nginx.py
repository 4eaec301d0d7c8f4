"""The configuration in docs/deploy.md, in a real nginx, before two servers."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.manual import code_blocks
from tests.pool.helpers import frozen, wait_until
from tests.serve.test_http import INFER, ask, host, request, serving

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
TOKEN = {"Authorization": "Bearer sesame"}

pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")


@contextlib.contextmanager
def balancer(servers):
    """Gives a function that posts a body through nginx, and returns the status."""
    (recipe,) = code_blocks("deploy.md", "nginx")
    with tempfile.TemporaryDirectory() as folder:
        hosts = map(host, servers)
        recipe, upstreams = re.subn(r"\bserver [^\s;{]+", lambda _: f"server {next(hosts)}", recipe)
        recipe, listeners = re.subn(r"\blisten [^\s;]+", f"listen unix:{folder}/s", recipe)
        assert (upstreams, listeners) == (len(servers), 1)  # so nothing but this test's own addresses is left
        folders = "".join(f"{x}_temp_path {x};" for x in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        Path(folder, "nginx.conf").write_text(
            f"daemon off; master_process off; pid pid; error_log stderr; events {{}}\n"
            f"http {{ access_log off; {folders}\n{recipe}}}"
        )

        def post(body, headers=TOKEN):
            with contextlib.closing(http.client.HTTPConnection("balancer")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(60)
                connection.sock.connect(f"{folder}/s")
                connection.request("POST", INFER, body, headers)
                return connection.getresponse().status

        with subprocess.Popen([NGINX, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as nginx:
            try:
                wait_until(lambda: nginx.poll() is not None or Path(folder, "pid").exists())
                yield post
            finally:
                nginx.kill()


@contextlib.contextmanager
def full(server):
    with ThreadPoolExecutor(1) as thread, frozen(server):
        thread.submit(ask, server, INFER, request(), TOKEN)
        wait_until(lambda: server.statistics().outstanding)
        yield


def test_the_recipe_passes_over_servers_that_are_full_or_gone_and_holds_nothing_against_them(monkeypatch):
    monkeypatch.setenv("CLPOOL_TOKEN", "sesame")
    body = json.dumps(request())
    with (
        serving(max_http_requests=1) as first,
        serving(max_http_requests=1) as second,
        balancer([first, second]) as post,
    ):
        assert [post(body, {}), post(body + " " * (2 << 20))] == [401, 200]
        with full(first):
            assert [post(body) for _ in range(4)] == [200] * 4
            with full(second):
                assert [post(body) for _ in range(4)] == [429] * 4
        before = [server.statistics().requests for server in (first, second)]
        assert [post(body) for _ in range(4)] == [200] * 4
        assert (first.statistics().requests > before[0], second.statistics().requests > before[1]) == (True, True)
        first.drain()
        assert [post(body) for _ in range(4)] == [200] * 4
        first.join()
        assert [post(body) for _ in range(4)] == [200] * 4
