"""Puts the library in a folder in place of any real ONNX Runtime, and takes it out again.

The folder itself is the record: the library is known by its contents, and a real one waits under its name plus KEPT.
"""

import os
import re
import sys
from pathlib import Path

from clpool.errors import RequestError
from clpool.onnxruntime.build import NAMES, library

KEPT = ".before-clpool"
COMMAND_FILE = "clpool-command.txt"

_COMMAND_HEADING = "clpool command 1"
_MARK = b"clpool in place of ONNX Runtime"
_ANY_RELEASE = re.compile(
    {"win32": r"(?i)onnxruntime\.dll", "darwin": r"libonnxruntime(\.\d+)*\.dylib"}.get(
        sys.platform, r"libonnxruntime\.so(\.\d+)*"
    )
)


def install(folder: Path) -> list[Path]:
    """Returns the real libraries that the folder now keeps. A second call updates the library."""
    present = _libraries(folder)
    real = [path for path in present if not _is_ours(path)]
    for path in real:
        if os.path.lexists(kept := _kept(path)):
            raise RequestError(f"{path} and {kept} are both real ONNX Runtimes; move away the one that you do not want")
    content = library()
    (folder / COMMAND_FILE).write_bytes(b"\n".join(map(os.fsencode, [_COMMAND_HEADING, *_command(folder), ""])))
    new = folder / f"{NAMES[0]}.new"  # so that a full disk leaves the real one in place
    try:
        new.write_bytes(content)
        new.chmod(0o755)
        for path in real:
            path.rename(_kept(path))
        new.replace(folder / NAMES[0])
    finally:
        new.unlink(missing_ok=True)
    for alias in {folder / name for name in NAMES}.union(present) - {folder / NAMES[0]}:
        alias.unlink(missing_ok=True)
        alias.symlink_to(NAMES[0])
    return list(map(_kept, _libraries(folder, KEPT)))


def undo(folder: Path) -> list[Path]:
    """Returns the real libraries that it has put back. One that has since taken the library's place stays."""
    ours, waiting = list(filter(_is_ours, _libraries(folder))), _libraries(folder, KEPT)
    if not (ours or waiting or (folder / COMMAND_FILE).exists()):
        raise RequestError(f"clpool's library is not in {folder}")
    for path in ours:
        path.unlink()
    (folder / COMMAND_FILE).unlink(missing_ok=True)
    return [_kept(path).rename(path) for path in waiting if not os.path.lexists(path)]


def _libraries(folder: Path, suffix: str = "") -> list[Path]:
    """Those that are there with the suffix, without it."""
    if not folder.is_dir():
        raise RequestError(f"{folder} is not a folder; name the one that holds the engine")
    names = [name.removesuffix(suffix) for name in sorted(os.listdir(folder)) if name.endswith(suffix)]
    return [folder / name for name in names if _ANY_RELEASE.fullmatch(name)]


def _kept(path: Path) -> Path:
    return path.with_name(path.name + KEPT)


def _is_ours(path: Path) -> bool:
    return path.is_file() and _MARK in path.read_bytes()


def _command(folder: Path) -> list[str]:
    """What the library runs to start a server. A bundle in the folder gets a relative path, so both can move."""
    if not getattr(sys, "frozen", False):
        return [sys.executable, "-P", "-m", "clpool"]
    program, folder = Path(sys.executable).resolve(), folder.resolve()
    return [str(program.relative_to(folder) if program.is_relative_to(folder) else program)]
