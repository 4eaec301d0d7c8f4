"""Files as people have them: renamed, repacked, cut short, or not networks at all."""

import codecs
import functools
import gzip
import io
import lzma
import os
import pickle
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clpool.errors import NetworkError
from clpool.formats import load, load_bytes, stream
from tests.formats.katago_file import KataGoFile
from tests.formats.lc0_file import MAGIC, Lc0File, varint
from tests.formats.leela_zero_file import LeelaZeroFile


def onnx_model():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(6, dtype=np.float32).reshape(3, 2), "w"))
    return model


BLOCKS = [["gpool", {"rope": "learned"}], "ffn", {"rope": "fixed"}]
FILES = {
    "katago binary": KataGoFile(17, BLOCKS, tip="board", metadata=True).data,
    "katago text": KataGoFile(14, ["gpool"], binary=False).data,
    "leela zero": LeelaZeroFile(side=3).data,
    "lc0": Lc0File("attention", moves_left=True).data,
    "onnx": onnx_model().SerializeToString(),
}
ENGINES = [name for name in FILES if name != "onnx"]

seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def results(net):
    return net.reference(net.sample_inputs(1))


@functools.cache
def original(kind):
    return results(load_bytes(FILES[kind]))


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("NET.PB.GZ", bytes),
        ("weights", gzip.compress),
        ("réseau 囲碁 [1] #2 %20 {x}.onnx", gzip.compress),
        ("builtin:net.txt", lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:])),
    ],
)
def test_content_decides_and_not_the_name(tmp_path, kind, name, pack):
    (tmp_path / name).write_bytes(pack(FILES[kind]))
    for source in (tmp_path / name, str(tmp_path / name)):
        net = load(source)
        assert name in net.description
        np.testing.assert_equal(results(net), original(kind))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes as a name")
def test_name_that_is_not_unicode(tmp_path):
    path = tmp_path / os.fsdecode(b"r\xe9seau")
    path.write_bytes(FILES["lc0"])
    assert load(path).description.encode().startswith(rb"r\udce9seau")


@pytest.mark.parametrize("kind", ["katago text", "leela zero"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data + b"\n \r\n\n",
        lambda data: b"\n" + data,
        lambda data: data.rstrip(),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b" ", b"\t"),
        lambda data: data.replace(b"\n", b" \n\n"),
    ],
    ids=["crlf", "blank lines", "blank start", "no last newline", "bom", "tabs", "double spaced"],
)
def test_text_as_editors_save_it(kind, pack, edit):
    np.testing.assert_equal(results(load_bytes(pack(edit(FILES[kind])))), original(kind))


def zipped(member):
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(member, pickle.dumps({}))
        return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (gzip.compress(b"\n"), "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html>", "web page"),
        (codecs.BOM_UTF8 + b"<html>404</html>", "web page"),
        (zipped("archive/data.pkl"), "PyTorch checkpoint"),
        (pickle.dumps({}, 2), "PyTorch checkpoint"),
        (zipped("net.bin.gz"), "zip archive"),
        (gzip.compress(tarfile.TarInfo("net.bin").tobuf()), "tar archive"),
        (gzip.compress(gzip.compress(FILES["lc0"])), "gzipped twice"),
        (lzma.compress(FILES["lc0"], preset=0), "only gzip"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        ((70).to_bytes(8, "little") + b'{"w":{', "safetensors"),
        (FILES["leela zero"].decode().encode("utf-16"), "UTF-16"),
        (b"(;GM[1]SZ[19])", r"not an ONNX, KataGo, Lc0 or Leela Zero network.*\(;GM"),
        (gzip.compress(FILES["leela zero"])[:-8] + bytes(8), "gzip data is damaged"),
        (MAGIC, "no weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(tmp_path, data, message):
    (tmp_path / "best.bin.gz").write_bytes(data)
    with pytest.raises(NetworkError, match=rf"best\.bin\.gz: .*{message}"):
        load(tmp_path / "best.bin.gz")


def test_sources_that_are_not_files(tmp_path):
    for source, message in [
        (tmp_path / "absent.onnx", "absent.onnx: cannot read the file: No such file"),
        (tmp_path, "cannot read the file"),
        ("a\0b", "null character"),
        (None, "expected a path"),
        ("builtin:shogi-1x8", "no built-in network"),
    ]:
        with pytest.raises(NetworkError, match=message):
            load(source)


def test_builtin_networks_load_by_name():
    assert load("builtin:go9-1x8", board=9).outputs["policy"].shape == (82,)
    with pytest.raises(NetworkError, match="builtin:go-1x8: only KataGo"):
        load("builtin:go-1x8", board=9)


def test_external_data_is_found_beside_a_file_and_never_for_bytes(tmp_path, monkeypatch):
    onnx.save(onnx_model(), tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    np.testing.assert_equal(results(load(tmp_path / "net.onnx")), original("onnx"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NetworkError, match=r"upload: .*external"):
        load_bytes((tmp_path / "net.onnx").read_bytes(), "upload")


def test_external_data_is_found_beside_the_file_that_a_link_points_to(tmp_path):
    target = tmp_path / "iteration-5" / "net.onnx"
    target.parent.mkdir()
    onnx.save(onnx_model(), target, save_as_external_data=True, location="net.data", size_threshold=0)
    (tmp_path / "latest.onnx").symlink_to(target)
    np.testing.assert_equal(results(load(tmp_path / "latest.onnx")), original("onnx"))


def test_nan_in_binary_weights():
    start, rest = FILES["katago binary"].split(b"@BIN@", 1)
    with pytest.raises(NetworkError, match=r"'stem\.weight' holds NaN"):
        load_bytes(start + b"@BIN@" + np.float32("nan").tobytes() + rest[4:])


def test_engine_formats_do_not_import_onnx(tmp_path):
    (tmp_path / "net").write_bytes(FILES["lc0"])
    code = "import sys, clpool.formats as f; f.load(sys.argv[1]); print({'onnx', 'google.protobuf'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "net"], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("head", "filler", "message"),
    [
        (b"", b"\0", "not an ONNX"),
        (MAGIC + b"\x52" + varint(1 << 31), b"\0", "past the limit of 2,147,483,647"),
        (b"\x08\x08\x3a" + varint(1 << 40), b"\0", "past the limit of 2,147,483,647"),
        (b"\x08\x08", b"\0", "damaged"),
        (b"net 8 22 19 ", b" ", "white space is past the limit"),
        (b"net 8 22 19 ", b"x", "expected a word"),
    ],
)
def test_endless_files_are_refused_before_they_are_unpacked(head, filler, message):
    data = gzip.compress(head) + gzip.compress(filler * (1 << 20)) * 5000
    tracemalloc.start()
    try:
        with pytest.raises(NetworkError, match=message):
            load_bytes(data)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_file_past_the_size_limit_is_not_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(stream.MAX_BYTES + 1)  # sparse
    with pytest.raises(NetworkError, match="past the limit of 4,294,967,296"):
        load(tmp_path / "huge")


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 100_000), ("MAX_WEIGHTS", 10_000)])
def test_limits_hold_for_the_sum_of_all_layers(monkeypatch, limit, value):
    data = gzip.compress(KataGoFile(blocks=["ordinary"] * 100).data)
    monkeypatch.setattr(stream, limit, value)
    with pytest.raises(NetworkError, match=f"past the limit of {value:,}"):
        load_bytes(data)


@pytest.mark.parametrize("kind", ENGINES)
@seeded
@given(data=st.data(), packed=st.booleans())
def test_a_cut_file_says_so(kind, data, packed):
    whole = gzip.compress(FILES[kind], 1) if packed else FILES[kind]
    # Plain text that has lost only some digits of its last number cannot be told from a whole file.
    end = len(whole) - 1 if packed or kind == "lc0" else len(whole) - len(whole.split()[-1]) - 1
    length = data.draw(st.integers(2, end) | st.integers(end - 300, end))
    with pytest.raises(NetworkError, match="truncated"):
        load_bytes(whole[:length])
