"""Tells a file's format from its first bytes, and names the things that are often taken for a network."""

import re
from typing import Literal

from clpool.errors import NetworkError

Format = Literal["clpool", "onnx", "lc0", "leela_zero", "katago"]

HEAD_BYTES = 1024

_EXPORT = "export the model to ONNX, or pass its arrays to clpool.Builder"

_MISTAKES = {
    rb"\s*\Z": "the file is empty",
    rb"version https://git-lfs": "this is a Git LFS pointer, not the network itself; fetch that with `git lfs pull`",
    rb"\s*<[!?a-zA-Z]": "this is a web page, not a network; download the file that the page links to",
    rb"PK\x03\x04.{26}[^\0]*/data\.pkl|\x80[\x02-\x05]": f"this is a PyTorch checkpoint or another pickle; {_EXPORT}",
    rb"PK\x03\x04": "this is a zip archive; unpack it and load the network inside",
    rb".{257}ustar[\0 ]": "this is a tar archive; unpack it and load the network inside",
    rb"\x1f\x8b": "the file is gzipped twice; unpack it once with gunzip",
    rb"\xfd7zXZ|BZh[1-9]1AY|\x28\xb5\x2f\xfd": "only gzip is unpacked here, not xz, bzip2 or zstd; unpack it first",
    rb"\x89HDF": f"this is an HDF5 file, such as Keras saves; {_EXPORT}",
    rb'.{4}\0{4}\{"': f"this is a safetensors file, which holds weights but no graph; {_EXPORT}",
    rb"(\xff\xfe|\xfe\xff\0)[\t-~]\0": "the file is UTF-16 text; save it as UTF-8",
}

_FORMATS: dict[Format, bytes] = {
    "clpool": rb"\x89clpool\n",
    "lc0": rb"\x0d\xc0\x01\0\0",  # field 1, the magic number
    "onnx": rb"\x08[\x01-\x7f]",  # field 1, the IR version
    "leela_zero": rb"\s*\d+[ \t\r]*\n\s*[-+.\w]+[ \t]+[-+.\w]",  # a version, then a line of several numbers
    "katago": rb"\s*[!-~]+\s+\d+\s+\d+\s+\d+\s",  # a name, a version and two counts of inputs
}


def detect(head: bytes) -> Format:
    """`head` is the first HEAD_BYTES after unpacking."""
    for pattern, message in _MISTAKES.items():
        if re.match(pattern, head, re.DOTALL):
            raise NetworkError(message)
    for name, pattern in _FORMATS.items():
        if re.match(pattern, head):
            return name
    cut = ", or is truncated" if len(head) < HEAD_BYTES else ""
    raise NetworkError(f"this is not an ONNX, KataGo, Lc0 or Leela Zero network{cut}; it begins {head[:24]!r}")
