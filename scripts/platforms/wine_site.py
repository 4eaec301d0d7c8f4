"""The `sitecustomize` of the Python that runs under Wine. Windows itself needs none.

As it starts, trio asks a socket for SIO_BSP_HANDLE_SELECT, which Wine lacks. SIO_BASE_HANDLE gives the same handle.
The patch waits until trio is imported, since most processes never import it.
"""

import sys
from importlib.machinery import PathFinder


class PatchTrio:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "trio._core._io_windows":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            base_handle = module._get_underlying_socket
            module._get_underlying_socket = lambda sock, *, which=None: base_handle(sock)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchTrio)
