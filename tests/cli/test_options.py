"""The options that come before a subcommand, and those that several share."""

from pathlib import Path

from clpool import __version__
from tests.cli.command import clpool, clpool_json
from tests.cli.in_process import error_of
from tests.formats.katago_file import KataGoFile


def test_the_version_and_the_headers_folder():
    assert clpool("--version").stdout == f"clpool {__version__}\n"
    assert "clpool_forward" in Path(clpool("--include-dir").stdout.strip(), "clpool.h").read_text("utf-8")


def test_a_board_may_be_a_rectangle(tmp_path):
    path = tmp_path / "kata.bin"
    path.write_bytes(KataGoFile(15).data)
    assert clpool_json("inspect", path, "--board", "5x7")["outputs"]["ownership"]["shape"] == [5, 7]
    assert "as in 9x13" in error_of("inspect", path, "--board", "5x", status=2)
