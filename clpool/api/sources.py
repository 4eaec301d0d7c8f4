"""What `open_pool`, `add` and `swap` take."""

import os
from collections.abc import Mapping

from numpy.typing import ArrayLike

from clpool.formats.torch import Module
from clpool.network.network import Network

Source = Network | str | os.PathLike[str]
Weights = Mapping[str, ArrayLike] | Module
