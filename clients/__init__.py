"""What other programs are built with: the C header, the ONNX Runtime library's source, and hooks for PyInstaller."""

import os


def pyinstaller_hooks() -> list[str]:
    """PyInstaller finds this as an entry point."""
    return [os.path.join(os.path.dirname(__file__), "pyinstaller")]
