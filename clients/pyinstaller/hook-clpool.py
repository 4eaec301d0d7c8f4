"""Tells PyInstaller about the modules that clpool imports by name, and about its data."""

from importlib.resources import files

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

DATA_PACKAGES = ["clpool.clients", "clpool.config", "clpool.kernels"]

hiddenimports = collect_submodules("clpool", filter=lambda name: name not in DATA_PACKAGES)
datas = [(str(files(name)), name.replace(".", "/")) for name in DATA_PACKAGES]
datas += collect_data_files("pyopencl") + copy_metadata("pyopencl")

# These are large. An application that uses clpool with one of them imports it too.
excludedimports = ["matplotlib", "onnx_ir", "onnxscript", "torch"]
