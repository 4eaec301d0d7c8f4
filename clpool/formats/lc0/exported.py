"""Finds the input format of a network that Lc0 has exported to ONNX. The export does not record it, but training does.

Two things in the first layer's weights set format 1 apart:

- Formats 1 to 3 give the fifty-move counter in plies, so the trainer divides that plane's weights by 99.
- Only format 1 fills the planes of the opponent's castling rights. In the others those weights get no training, like
  the weights of the unused plane: they decay, or stay as random as they began.

Nothing so plain tells the other formats from each other.
"""

import itertools

import numpy as np

from clpool.network.graph import FLOAT, Array, Graph, evaluate

UNKNOWN = "unknown"

_SHAPE = (112, 8, 8)
_THEIR_QUEENSIDE, _THEIR_KINGSIDE, _COUNTER, _UNUSED, _ONES = 106, 107, 109, 110, 111
_LAYERS = 2  # a dense positional embedding comes first, and reads only the pieces
# Norms, as shares of the median plane's. In trained networks of format 1, the counter's is near 0.02, the castling
# planes' near 0.4, and the unused plane's near 0.001. The two castling planes have a correlation of 0.5 or more.
_SMALL = 0.15
_DECAYED = 0.1
_TRAINED_RATIO = 4
_TRAINED_CORRELATION = 0.35


def input_format(graph: Graph) -> int | str:
    """1, or UNKNOWN."""
    if (responses := _responses(graph)) is None:
        return UNKNOWN
    norms = np.linalg.norm(responses, axis=1)
    usual, castling = np.median(norms), min(norms[_THEIR_QUEENSIDE], norms[_THEIR_KINGSIDE])
    if not (norms[_COUNTER] < _SMALL * usual and castling > _DECAYED * usual):
        return UNKNOWN
    correlation = (
        responses[_THEIR_QUEENSIDE] @ responses[_THEIR_KINGSIDE] / norms[_THEIR_QUEENSIDE] / norms[_THEIR_KINGSIDE]
    )
    return 1 if castling > _TRAINED_RATIO * norms[_UNUSED] or correlation > _TRAINED_CORRELATION else UNKNOWN


def _responses(graph: Graph) -> Array | None:
    """For each plane, what filling it with ones adds to the result of the first layer that reads all planes."""
    planes, *others = graph.inputs.values()
    if others or planes.shape != _SHAPE:
        return None
    filled = np.broadcast_to(np.eye(_SHAPE[0] + 1, _SHAPE[0], dtype=FLOAT)[..., None, None], (_SHAPE[0] + 1, *_SHAPE))
    for layer in itertools.islice((x for x in graph.tensors if x.op and not x.static and x.op.flops(x)), _LAYERS):
        (results,) = evaluate([layer], {planes: filled})
        if (responses := (results[:-1] - results[-1]).reshape(_SHAPE[0], -1))[_ONES].any():
            return np.asarray(responses)
    return None
