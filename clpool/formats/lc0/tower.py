"""The residual tower of Lc0's convolutional networks."""

from clpool.formats.lc0.header import Weights
from clpool.formats.lc0.weights import activate, convolution, dense
from clpool.formats.protobuf import Message
from clpool.formats.weights import check_blocks
from clpool.network import layers
from clpool.network.graph import Tensor


def tower(planes: Tensor, weights: Message, activation: str) -> Tensor:
    """The result is (channels, 8, 8)."""
    blocks = weights.repeated(Weights.BLOCKS)
    check_blocks(len(blocks))
    x = activate(convolution("stem", planes, weights.message(Weights.STEM), 3), activation)
    for index, block in enumerate(blocks):
        x = _block(f"block{index}", x, Message(block), activation)
    return x


def _block(name: str, x: Tensor, block: Message, activation: str) -> Tensor:
    """Fields 1 and 2 are the convolutions, and 3 the squeeze-and-excitation unit."""
    channels = x.shape[0]
    y = activate(convolution(f"{name}.first", x, block.message(1), 3), activation)
    y = convolution(f"{name}.second", y, block.message(2), 3, channels)
    if 3 in block:
        unit = block.message(3)
        squeezed = activate(dense(f"{name}.squeeze", layers.reduce("mean", y, (1, 2)), unit, 1), activation)
        excited = dense(f"{name}.excite", squeezed, unit, 3, 2 * channels)
        gates = layers.activation(layers.take(excited, range(channels)), "sigmoid")
        offsets = layers.take(excited, range(channels, 2 * channels))
        y = layers.add(layers.mul(y, layers.per_channel(gates, y)), layers.per_channel(offsets, y))
    return activate(layers.add(y, x), activation)
