#!/usr/bin/env python3
"""Times `pool.swap(module)` for a residual tower, on the GPU if PyTorch has one, and checks each version's outputs."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
import trio

import clpool
from clpool.network.accuracy import TOLERANCE, worst_error

sys.path.append(str(Path(__file__).resolve().parents[1] / "engines"))
from connect4 import COLUMNS, ROWS
from trainer import Model


async def run(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model(args.blocks, args.channels).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    boards = (torch.rand(16, 3, ROWS, COLUMNS, device=device) < 0.3).float()
    started = time.perf_counter()
    net = model.network()
    print(f"from_torch, with the module on {device}: {time.perf_counter() - started:.1f} s", flush=True)
    times, errors = [], []
    async with clpool.open_pool(net, devices=args.devices, max_batch=args.max_batch) as pool:
        await pool.wait_ready()
        for _ in range(args.swaps):
            optimizer.zero_grad()
            policy, value = model.train()(boards)
            (value.square().mean() - policy[:, 0].mean()).backward()
            optimizer.step()
            with torch.no_grad():
                expected = {name: y.cpu().numpy() for name, y in zip(net.outputs, model.eval()(boards), strict=True)}
            started = time.perf_counter()
            await pool.swap(model)
            times.append(time.perf_counter() - started)
            errors.append(worst_error(await pool.forward(boards.cpu().numpy()), expected, "fp16")[0])
    print(f"swap: median {statistics.median(times):.3f} s, worst {max(times):.3f} s; worst error {max(errors):.1e}")
    if not max(errors) <= TOLERANCE["fp16"]:
        sys.exit("the pool's outputs differ from PyTorch's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--devices", default="auto", help="the pool's devices")
    parser.add_argument("--blocks", type=int, default=10, help="the network's depth")
    parser.add_argument("--channels", type=int, default=128, help="the network's width")
    parser.add_argument("--max-batch", type=int, default=256, help="the pool's largest batch")
    parser.add_argument("--swaps", type=int, default=10, help="how many to time")
    trio.run(run, parser.parse_args())


if __name__ == "__main__":
    main()
