"""The programs on games and engines in the manual run as written, on small networks under the names that they use."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("chess", reason="needs python-chess")

import clpool
from tests.engines.scripts import ENGINES
from tests.formats.katago_file import KataGoFile
from tests.formats.lc0_file import Lc0File
from tests.manual import code_blocks


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "maia-1500.pb.gz").write_bytes(Lc0File().data)
    (tmp_path / "g170-b6c96-s175395328-d26788732.bin.gz").write_bytes(KataGoFile().data)
    monkeypatch.chdir(tmp_path)
    for name in ("BlockingPool", "open_pool"):  # so that no kernels are built
        monkeypatch.setattr(clpool, name, partial(getattr(clpool, name), devices="numpy"))


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")
def test_analysing_games(capsys):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    commands = code_blocks("games.md", "sh")[0].strip() + " --device numpy"
    table = subprocess.check_output(["sh", "-ec", commands], env=environment, text=True)
    assert "   7  Black                              100.0%    0.0%  (no legal move)\nMistakes" in table
    for program in code_blocks("games.md", "python"):
        exec(program, {})
    expected = r"[a-h1-8]{4} \d+%\nBlack wins \d+% and loses \d+%\nThe .* \d of 7 moves\n\w+ \d+% [-+][\d.]+\n"
    assert re.fullmatch(expected, capsys.readouterr().out)


def test_the_search(capsys, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ENGINES)
    from trainer import Model

    Path("connect4-run").mkdir()
    torch.save(Model(2, 32).state_dict(), "connect4-run/trained.pt")
    exec(code_blocks("engines.md", "python")[0], {})
    assert int(capsys.readouterr().out) in range(7)
