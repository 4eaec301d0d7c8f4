"""PyTorch networks in the shapes that engines run, with random weights. Each returns (policy, value)."""

import torch
import torch.nn.functional as F
from torch import nn


def conv_relu(layer, x, skip=None):
    """In half precision it calls cuDNN's fused kernels."""
    if x.dtype != torch.half:
        return F.relu(layer(x) if skip is None else layer(x) + skip)
    window = layer.stride, layer.padding, layer.dilation, layer.groups
    if skip is None:
        return torch.cudnn_convolution_relu(x, layer.weight, layer.bias, *window)
    return torch.cudnn_convolution_add_relu(x, layer.weight, skip, 1.0, layer.bias, *window)


class Tower(nn.Module):
    """AlphaZero's plain residual tower."""

    def __init__(self, planes, blocks, channels, board, moves):
        super().__init__()
        self.shape, points = (planes, *board), board[0] * board[1]
        self.stem = nn.Conv2d(planes, channels, 3, padding=1)
        self.tower = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2 * blocks))
        self.p1, self.p2 = nn.Conv2d(channels, 8, 1), nn.Linear(8 * points, moves)
        self.v1, self.v2, self.v3 = nn.Conv2d(channels, 8, 1), nn.Linear(8 * points, 128), nn.Linear(128, 1)

    def forward(self, x):
        x = conv_relu(self.stem, x)
        for first, second in zip(self.tower[::2], self.tower[1::2], strict=True):
            x = conv_relu(second, conv_relu(first, x), x)
        value = self.v3(F.relu(self.v2(F.relu(self.v1(x)).flatten(1))))
        return self.p2(F.relu(self.p1(x)).flatten(1)), torch.tanh(value)


class Stack(nn.Module):
    """A stem, like blocks and small heads. The peer compiles the blocks with torch.compile."""

    def __init__(self, planes, board, width, blocks, tokens=False, stem=3):
        super().__init__()
        self.shape, self.tokens = (planes, *board), tokens
        self.stem = nn.Conv2d(planes, width, stem, padding="same")
        self.blocks = nn.ModuleList(blocks)
        self.policy, self.v1, self.v2 = nn.Linear(width, 4), nn.Linear(width, 128), nn.Linear(128, 3)

    def forward(self, x):
        x = self.stem(x)
        x = x.flatten(2).transpose(1, 2) if self.tokens else x
        for block in self.blocks:
            x = block(x)
        x = x if self.tokens else x.flatten(2).transpose(1, 2)
        return self.policy(x).flatten(1), self.v2(F.relu(self.v1(x.mean(1))))


class Preactivated(nn.Sequential):
    def __init__(self, inputs, outputs, size):
        super().__init__(
            nn.BatchNorm2d(inputs), nn.Mish(), nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        )
        nn.init.normal_(self[2].weight, std=1.3 * (inputs * size * size) ** -0.5)
        nn.init.normal_(self[0].bias, std=0.1)


class Nested(nn.Module):
    """KataGo's nested bottleneck block, less its pooling."""

    def __init__(self, width):
        super().__init__()
        half = width // 2
        self.down, self.up = Preactivated(width, half, 1), Preactivated(half, width, 1)
        self.inner = nn.ModuleList(
            nn.Sequential(Preactivated(half, half, 3), Preactivated(half, half, 3)) for _ in range(2)
        )
        self.up[2].weight.data *= 0.2

    def forward(self, x):
        y = self.down(x)
        for pair in self.inner:
            y = y + pair(y)
        return x + self.up(y)


class SqueezeExcitation(nn.Module):
    """The residual block of Lc0's convolutional networks."""

    def __init__(self, width, hidden):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.excite = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 2 * width))

    def forward(self, x):
        y = self.second(F.relu(self.first(x)))
        scale, shift = self.excite(y.mean((2, 3)))[:, :, None, None].chunk(2, 1)
        return F.relu(x + y * scale.sigmoid() + shift)


class InvertedResidual(nn.Sequential):
    """MobileNetV2's block, with a depthwise convolution between two of 1x1."""

    def __init__(self, width, wide):
        super().__init__(
            nn.Conv2d(width, wide, 1),
            nn.ReLU(),
            nn.Conv2d(wide, wide, 3, padding=1, groups=wide),
            nn.ReLU(),
            nn.Conv2d(wide, width, 1),
        )

    def forward(self, x):
        return x + super().forward(x)


class Encoder(nn.Module):
    """Lc0's encoder layer: post-norm, Mish, and attention logits that a small network (smolgen) adds to."""

    def __init__(self, width, heads, hidden, spread):
        super().__init__()
        self.heads, self.spread = heads, spread
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, hidden), nn.Mish(), nn.Linear(hidden, width))
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.compress = nn.Linear(width, 32, bias=False)
        self.generate = nn.Sequential(
            nn.Linear(2048, 256),
            nn.SiLU(),
            nn.LayerNorm(256),
            nn.Linear(256, 256 * heads),
            nn.SiLU(),
            nn.LayerNorm(256 * heads),
        )

    def forward(self, x):
        n = x.shape[0]
        q, k, v = (f(x).view(n, 64, self.heads, -1).transpose(1, 2) for f in (self.q, self.k, self.v))
        bias = self.spread(self.generate(self.compress(x).flatten(1)).view(n, self.heads, 256)).view(
            n, self.heads, 64, 64
        )
        mixed = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        x = self.first(x + 0.43 * self.out(mixed))
        return self.second(x + 0.43 * self.feed(x))


class RmsNorm(nn.Module):
    """Spelled out, as the ONNX exporter needs. torch.compile makes one kernel of it."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(1 + 0.1 * torch.randn(width))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * self.gain


class RotaryLayer(nn.Module):
    """KataGo's transformer layer on a full board: RMS norm, heads of 32 with learned rotary angles, and SwiGLU."""

    def __init__(self, width, hidden):
        super().__init__()
        self.heads, self.first, self.second = width // 32, RmsNorm(width), RmsNorm(width)
        sizes = (width, 3 * width), (width, width), (width, 2 * hidden), (hidden, width)
        self.qkv, self.out, self.up, self.down = (nn.Linear(*size, bias=False) for size in sizes)
        nn.init.normal_(self.qkv.weight, std=width**-0.5)
        points = torch.cartesian_prod(torch.arange(19.0), torch.arange(19.0))
        angles = (points @ (0.3 * torch.randn(2, width // 2))).view(361, self.heads, 16, 1)
        self.register_buffer("cos", angles.cos().repeat(1, 1, 1, 2))
        self.register_buffer("sin", angles.sin() * torch.tensor([-1, 1]))

    def turn(self, x):
        pairs = x.view(-1, 361, self.heads, 16, 2)
        return (pairs * self.cos + pairs.flip(-1) * self.sin).flatten(3)

    def forward(self, x):
        q, k, v = (y.view(-1, 361, self.heads, 32) for y in self.qkv(self.first(x)).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (self.turn(q), self.turn(k), v)))
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        hidden, gate = self.up(self.second(x)).chunk(2, -1)
        return x + self.down(F.silu(hidden) * gate)


class NestedTransformer(nn.Module):
    """KataGo's nested bottleneck block round transformer layers. Its batch norms are a scale and a shift."""

    def __init__(self, width, layers, hidden):
        super().__init__()
        half = width // 2
        self.down, self.up = nn.Linear(width, half, bias=False), nn.Linear(half, width, bias=False)
        self.inner = nn.Sequential(*(RotaryLayer(half, hidden) for _ in range(layers)))
        self.scales = nn.ParameterList(1 + 0.1 * torch.randn(size) for size in (width, half))
        self.shifts = nn.ParameterList(0.1 * torch.randn(size) for size in (width, half))

    def forward(self, x):
        y = self.inner(self.down(F.silu(x * self.scales[0] + self.shifts[0])))
        return x + self.up(F.silu(y * self.scales[1] + self.shifts[1]))


def katago_transformer(blocks, width, layers, hidden):
    return Stack(22, (19, 19), width, [NestedTransformer(width, layers, hidden) for _ in range(blocks)], tokens=True)


def katago(blocks, width):
    return Stack(22, (19, 19), width, [Nested(width) for _ in range(blocks)])


def lc0(layers, width, heads, hidden):
    spread = nn.Linear(256, 4096, bias=False)
    return Stack(112, (8, 8), width, [Encoder(width, heads, hidden, spread) for _ in range(layers)], True, stem=1)


NETS = {
    "chess-6x64": lambda: Tower(112, 6, 64, (8, 8), 1858),
    "go-6x96": lambda: Tower(18, 6, 96, (19, 19), 362),
    "chess-20x256": lambda: Tower(112, 20, 256, (8, 8), 1858),
    "go-20x256": lambda: Tower(18, 20, 256, (19, 19), 362),
    "katago-b18c384": lambda: katago(18, 384),
    "katago-b28c512": lambda: katago(28, 512),
    "katago-b10c384tf": lambda: katago_transformer(10, 384, 2, 512),
    "katago-b11c768tf": lambda: katago_transformer(11, 768, 3, 1152),
    "lc0-10x256": lambda: lc0(10, 256, 8, 1024),
    "lc0-15x1024": lambda: lc0(15, 1024, 32, 1536),
}
OTHERS = {
    "gomoku-12x192": lambda: Tower(4, 12, 192, (15, 15), 225),
    "connect4-10x128": lambda: Tower(3, 10, 128, (6, 7), 7),
    "shogi-15x224": lambda: Tower(119, 15, 224, (9, 9), 2187),
    "se-15x192": lambda: Stack(112, (8, 8), 192, [SqueezeExcitation(192, 32) for _ in range(15)]),
    "mobile-16x128": lambda: Stack(21, (19, 19), 128, [InvertedResidual(128, 512) for _ in range(16)]),
}
"""Other boards, widths and blocks, which run only when they are named."""


def make(name):
    torch.manual_seed(0)
    return (NETS | OTHERS)[name]().eval()
