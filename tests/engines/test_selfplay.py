"""The AlphaZero loop, for a few seconds. How strong it gets is a benchmark: docs/performance.md."""

import json
import subprocess
import sys

import pytest

from tests.engines.scripts import ENGINES, SCRIPTS
from tests.serve.servers import ServerThread

torch = pytest.importorskip("torch")

SMALL = ["--minutes=0.08", "--games=16", "--visits=8", "--blocks=1", "--channels=8", "--match=10"]


def selfplay(*arguments):
    command = [sys.executable, ENGINES / "selfplay.py", *SMALL, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def check_run(done, folder):
    assert (done.returncode, done.stderr) == (0, "")
    first, *_, last = json.loads((folder / "strength.json").read_text())
    assert (first["version"], last["version"] > 1, last["won"] + last["drawn"] + last["lost"]) == (1, True, 10)
    assert "positions a second" in done.stdout
    assert (folder / "strength.png").read_bytes().startswith(b"\x89PNG")
    before, after = (torch.load(folder / f"{name}.pt") for name in ("untrained", "trained"))
    assert not torch.allclose(before["policy.weight"], after["policy.weight"])


@pytest.mark.long
def test_it_trains_on_a_local_pool_and_keeps_an_earlier_run(tmp_path):
    check_run(selfplay("--out", tmp_path, "--minutes=0.001"), tmp_path)  # less than its first round takes
    again = selfplay("--out", tmp_path)
    assert (again.returncode, "holds an earlier run" in again.stderr) == (2, True)


@pytest.mark.long
def test_it_trains_on_a_server_and_leaves_it_as_it_was(tmp_path):
    with ServerThread("builtin:go5-1x8", allow_swap=True) as server:
        check_run(selfplay("--out", tmp_path, "--connect", server.address), tmp_path)
        assert server.statistics().versions == {"default": 1}


@pytest.mark.long
def test_the_benchmark_gets_right_outputs_from_clpool_and_each_peer():
    sizes = ["--blocks=1", "--channels=8", "--games=8", "--visits=8", "--leaves=2", "--processes=2"]
    command = [sys.executable, SCRIPTS / "bench" / "self_play.py", *sizes, "--seconds=0.1", "--turns=1", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert {name.partition(":")[0] for name in json.loads(done.stdout)} == {"one_at_a_time", "hand_batched", "clpool"}
