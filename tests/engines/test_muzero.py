"""The MuZero loop, for two short rounds."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.engines.scripts import ENGINES


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_each_round_plays_trains_and_swaps():
    sizes = ["--rounds=2", "--games=4", "--steps=10", "--visits=4", "--channels=4", "--devices=numpy"]
    done = subprocess.run([sys.executable, ENGINES / "muzero.py", *sizes], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    rounds = re.findall(r"version (\d+): loss ([\d.]+), won \d+% against random moves", done.stdout)
    assert [version for version, _ in rounds] == ["2", "3"]
