"""PyInstaller searches only sys.path, on which an editable install is not."""

from importlib.resources import files
from pathlib import Path


def pre_find_module_path(api):
    api.search_dirs = [str(Path(str(files("clpool"))).parent)]
