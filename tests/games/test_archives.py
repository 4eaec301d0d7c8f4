"""Folders and archives give up their files of games, within a limit, and damage is reported."""

import bz2
import gzip
import io
import lzma
import os
import random
import sys
import tarfile
import zipfile

import pytest

from clpool import RequestError
from clpool.games import archives
from clpool.games.archives import GO_SUFFIXES, Member, Unpacker, files_in
from tests.games.records import SGF

GAME = SGF.encode()
FILES = {"2020/a.sgf": GAME, "README": b"hello", "__MACOSX/._a.sgf": b"\0\5", "B.SGF.gz": gzip.compress(GAME * 2)}


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def zstd(data):
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return pytest.importorskip(module, reason="needs zstd").compress(data)


def contents(file):
    """Each member's name, and its bytes or its error."""
    found = []
    for member in Unpacker(file, GO_SUFFIXES).members("x"):
        try:
            found.append((member.name, member.file.read() if isinstance(member, Member) else member.cause))
        except RequestError as error:
            found.append((member.name, str(error)))
    return found


@pytest.fixture
def unpack(tmp_path):
    def unpack(data):
        (tmp_path / "x").write_bytes(data)
        with open(tmp_path / "x", "rb") as file:
            return contents(file)

    return unpack


@pytest.mark.parametrize("compress", [gzip.compress, zstd, bz2.compress, lzma.compress], ids=["gz", "zst", "bz2", "xz"])
def test_a_compressed_file_is_read_whole_or_reported(unpack, compress):
    assert unpack(compress(GAME) * 2) == [("x", GAME * 2)]
    ((_, error),) = unpack(compress(GAME)[:-4])
    assert "it cannot be read" in error


@pytest.mark.parametrize("pack", [zipped, tarred, lambda files: gzip.compress(tarred(files))], ids=range(3))
def test_an_archive_gives_only_its_files_of_games(unpack, pack):
    assert unpack(pack(FILES)) == [("x/2020/a.sgf", GAME), ("x/B.SGF.gz", GAME * 2)]


def test_a_folder_gives_its_files_of_games_and_its_archives_in_order(tmp_path):
    for name in [*FILES, "c.zip", "d.pgn", "net.bin.gz", ".trash/e.sgf"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert files_in(str(tmp_path), GO_SUFFIXES) == [str(tmp_path / x) for x in ("2020/a.sgf", "B.SGF.gz", "c.zip")]


def test_damage_in_an_archive_is_reported(unpack):
    data = bytearray(zipped({"a.sgf": GAME, "b.sgf": GAME}))
    data[45] ^= 1
    (_, error), second = unpack(data)
    assert ("it cannot be read" in error, second) == (True, ("x/b.sgf", GAME))
    data = bytearray(tarred({"a.sgf": GAME, "b.sgf": GAME * 1000}))
    data[1024] ^= 1
    assert unpack(data) == [("x/a.sgf", GAME), ("x", "it cannot be read to its end: a tar header is damaged")]


def test_an_archive_may_expand_only_so_far(unpack, monkeypatch):
    monkeypatch.setattr(archives, "ANY_EXPANSION_BYTES", 1 << 16)
    large = {f"{n}.sgf": bytes(1 << 20) for n in range(3)}
    for data in (gzip.compress(large["0.sgf"]), zipped(large), bz2.compress(tarred(large))):
        ((_, error),) = unpack(data)
        assert "expands past the limit of 200 times its size" in error
    ordinary = random.Random(0).randbytes(1 << 17).hex().encode()
    assert unpack(gzip.compress(ordinary)) == [("x", ordinary)]
    nested = GAME
    for _ in range(5):
        nested = gzip.compress(nested)
    assert unpack(nested) == [("x", "archives are nested deeper than the limit of 4")]


@pytest.mark.skipif(os.name != "posix", reason="needs a pipe that is known not to seek")
def test_a_pipe_takes_anything_but_zip():
    found = []
    for data in (gzip.compress(GAME), zipped(FILES)):
        reader, writer = os.pipe()
        with open(writer, "wb") as file:
            file.write(data)
        with open(reader, "rb") as file:
            found += contents(file)
    assert found[0] == ("x", GAME)
    assert "a zip archive cannot be read from a pipe" in found[1][1]
