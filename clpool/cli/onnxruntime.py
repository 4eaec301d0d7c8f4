"""`clpool onnxruntime`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from clpool.onnxruntime import install


def onnxruntime(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of the engine, or of its ONNX Runtime.")],
    undo: Annotated[bool, typer.Option("--undo", help="Remove the library, and put back any real one.")] = False,
) -> None:
    """Run an ONNX Runtime engine on clpool.

    This compiles a library with ONNX Runtime's name and C API, and puts it in DIR. It uses $CC, or else the compiler
    that the onnxruntime extra installs, or else cc. A real ONNX Runtime in DIR is kept, with .before-clpool added to
    its name.

    It also writes clpool-command.txt, which tells the library how to start a server. The first line of that file is
    `clpool command 1`, and each further line is one word of the command. Creating a session waits until the fastest
    kernels are built. The library never touches standard input or output.
    """
    if undo:
        restored = install.undo(folder)
        print(f"Removed clpool's library from {folder}", *(f"Put back {path}" for path in restored), sep="\n")
        return
    kept = install.install(folder)
    print(f"Put clpool's library in {folder}", *(f"Kept the real one as {path}" for path in kept), sep="\n")
    if not kept and sys.platform != "win32":
        variable = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
        print(f"If the engine does not look there, start it with {variable}={shlex.quote(str(folder.resolve()))}")
