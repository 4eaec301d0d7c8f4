"""Prints the results of `versus_torch.py --json` as a Markdown table, and draws their ratios."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    cells = {(record["network"], record["load"]): record for record in json.loads(args.results.read_text())}
    networks, loads = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))

    print(f"| Network | {' | '.join(loads)} |\n|---|{'--:|' * len(loads)}")
    for network in networks:
        row = [cells[network, load] for load in loads]
        texts = [f"{float(format(cell['clpool'], '.3g')):,.0f} ({cell['ratio']:.2f})" for cell in row]
        print(f"| {network} | {' | '.join(texts)} |")

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(loads)
    for number, load in enumerate(loads):
        places = [i - 0.4 + (number + 0.5) * width for i in range(len(networks))]
        axes.bar(places, [cells[network, load]["ratio"] for network in networks], 0.9 * width, label=load)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(networks)), networks, rotation=20, ha="right")
    axes.set_ylabel("speed relative to PyTorch")
    figure.legend(title="requests in flight x positions", loc="outside upper right", ncols=len(loads), frameon=False)
    figure.savefig(args.picture, dpi=90)


if __name__ == "__main__":
    main()
