"""ONNX Runtime and PyTorch for self_play.py, as functions from uint8 boards to float32 outputs."""

import copy
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
import torch_model
from measure import Arrays
from torch.nn.utils import fuse_conv_bn_eval
from torch_peer import Lane
from trainer import Model

import clpool
from clpool.network.accuracy import Precision

OUTPUTS = ["policy", "value"]


class Peer(NamedTuple):
    name: str
    call: Callable[[np.ndarray], Arrays]
    precision: Precision


def random_network(blocks: int, channels: int, path: Path) -> Model:
    """Untrained, but with batch-norm statistics from random boards, so that its outputs depend on the position."""
    torch.manual_seed(0)
    model = Model(blocks, channels)
    with torch.no_grad():
        for _ in range(30):
            model((torch.rand(16, 3, 6, 7) < 0.3).float())
    example, batch = torch.zeros(2, 3, 6, 7), {0: torch.export.Dim.DYNAMIC}
    torch.onnx.export(
        model.eval(), (example,), path, output_names=OUTPUTS, dynamic_shapes=[batch], external_data=False, verbose=False
    )
    return model


def peers(model: Model, path: Path, gpu: bool, most_rows: int) -> Iterator[Peer]:
    if not gpu:
        for threads in sorted({1, os.cpu_count() or 1}):
            yield Peer(f"ONNX Runtime, {threads} threads", _session(path, "CPUExecutionProvider", threads), "fp32")
        yield Peer("PyTorch", _eager(model, "cpu", torch.float32), "fp32")
        return
    torch.backends.cudnn.benchmark = False  # the eager batches differ in size, and each new one would be timed
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        yield Peer("ONNX Runtime", _session(path, "CUDAExecutionProvider", 1), "fp16")  # it multiplies in TF32
    yield Peer("PyTorch", _eager(model, "cuda", torch.float16), "fp16")
    yield Peer("PyTorch with CUDA graphs", _graphed(clpool.load(path), most_rows), "fp16")


def _session(path: Path, provider: str, threads: int) -> Callable[[np.ndarray], Arrays]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, [provider])
    return lambda boards: dict(zip(OUTPUTS, session.run(OUTPUTS, {"board": boards.astype(np.float32)}), strict=True))


def _eager(model: Model, device: str, dtype: torch.dtype) -> Callable[[np.ndarray], Arrays]:
    model = copy.deepcopy(model)
    for pair in [m for m in model.modules() if isinstance(m, torch.nn.Sequential) and len(m) == 2]:
        pair[0], pair[1] = fuse_conv_bn_eval(*pair), torch.nn.Identity()
    model.to(device, dtype, memory_format=torch.channels_last)

    @torch.inference_mode()
    def call(boards: np.ndarray) -> Arrays:
        outputs = model(torch.from_numpy(boards).to(device).to(dtype, memory_format=torch.channels_last))
        return {name: y.float().cpu().numpy() for name, y in zip(OUTPUTS, outputs, strict=True)}

    return call


@torch.no_grad()
def _graphed(net: clpool.Network, most_rows: int) -> Callable[[np.ndarray], Arrays]:
    """The tuned baseline of torch_peer.py. A graph has one batch size, so a batch is padded to the next of nine."""
    model = torch_model.Model(net._graph, "cuda", torch.float16)
    sizes = sorted({1, *(-(-most_rows * eighths // 8) for eighths in range(1, 9))})
    padded = np.zeros((most_rows, *net.inputs["board"].shape), np.uint8)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        lanes = {size: Lane(model, net, {"board": padded[:size]}) for size in sizes}

    def call(boards: np.ndarray) -> Arrays:
        size = next(size for size in sizes if size >= len(boards))
        padded[: len(boards)] = boards
        lanes[size].start({"board": padded[:size]})
        return {name: y[: len(boards)] for name, y in lanes[size].finish().items()}

    return call
