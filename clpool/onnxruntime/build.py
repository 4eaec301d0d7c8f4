"""Compiles the library for this system."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from clpool.errors import RequestError, os_errors_as

SOURCES = Path(str(files("clpool.clients") / "onnxruntime"))

# The library's own name, and then the others by which programs ask for it.
NAMES = {
    "win32": ["onnxruntime.dll"],
    "darwin": ["libonnxruntime.1.dylib", "libonnxruntime.dylib"],
}.get(sys.platform, ["libonnxruntime.so.1", "libonnxruntime.so"])


def library() -> bytes:
    """A bundle has no compiler, and carries the library beside its sources."""
    if (built := SOURCES / NAMES[0]).exists():
        return built.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, NAMES[0])
        flags = ["-std=c11", "-O3", "-s", "-shared", "-fvisibility=hidden", *_system_flags(Path(folder))]
        command = [*_compiler(), str(SOURCES / "library.c"), "-o", str(output), *flags]
        with os_errors_as(RequestError, f"cannot run the C compiler {command[0]!r}"):
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RequestError(f"the library did not compile: {shlex.join(command)}\n{done.stdout}{done.stderr}")
        return output.read_bytes()


def _compiler() -> list[str]:
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen, posix=sys.platform != "win32")
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-P", "-m", "ziglang", "cc", "-mcpu=baseline"]  # a bundle goes to other processors
    if shutil.which("cc"):
        return ["cc"]
    raise RequestError("the library needs a C compiler: pip install 'clpool[onnxruntime]'")


def _system_flags(folder: Path) -> list[str]:
    if sys.platform == "win32":
        return ["-lws2_32"]
    if sys.platform == "darwin":
        return [f"-Wl,-install_name,@rpath/{NAMES[0]},-compatibility_version,1.99.0,-current_version,1.99.0"]
    # A program asks for the symbol version of the very release that it was linked with. The loader is content if the
    # library defines that version, and takes a symbol that has none.
    script = folder / "versions"
    script.write_text("".join(f"VERS_1.{minor}.{patch} {{}};\n" for minor in range(100) for patch in range(10)))
    return ["-fPIC", "-pthread", "-ldl", f"-Wl,-soname,{NAMES[0]}", f"-Wl,--version-script={script}"]
