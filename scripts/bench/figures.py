"""Writes the figures into docs/performance.md and the README, from the benchmarks' JSON files in docs/figures.

A page has a line `<!-- figures: NAME -->` before each part that is generated, and `<!-- end -->` after it.
"""

import argparse
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import clpool

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "docs" / "figures"
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
RELEASE = clpool.__version__.partition(".dev")[0]
RUNTIMES = {"Portable Computing Language": "PoCL", "Intel(R) OpenCL": "Intel"}

Record = dict[str, Any]
Records = list[Record]


def read(name: str) -> Record:
    run = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
    if run["version"] != 1:
        sys.exit(f"{name}.json has version {run['version']} of the format, and this script reads version 1")
    for record in run["records"]:
        if "network" in record:
            record["network"] = Path(record["network"].removeprefix("builtin:")).name.partition(".")[0]
    return run


def number(value: float) -> str:
    """To three significant digits."""
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{float(f'{value:.3g}'):,.0f}"


def span(ratios: Iterable[float], digits: int = 1) -> str:
    ordered = sorted(ratios)
    return " to ".join(dict.fromkeys(f"{ratio:.{digits}f}" for ratio in (ordered[0], ordered[-1])))


def distinct(records: Records, *keys: str) -> list[Any]:
    """The values of one key, or the tuples of several, in order of appearance."""
    return list(dict.fromkeys(tuple(r[key] for key in keys) if keys[1:] else r[keys[0]] for r in records))


def having(records: Records, **wanted: object) -> Records:
    return [record for record in records if wanted.items() <= record.items()]


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others are aligned as numbers."""
    rule = "|" + "---|" * labels + "--:|" * (len(heads) - labels)
    head, *lines = (f"| {' | '.join(map(str, row))} |" for row in (heads, *rows))
    return "\n".join([head, rule, *lines])


def grid(records: Records, corner: str, row: str, column: str, cell: Callable[[Record], str]) -> str:
    cells, columns = {(r[row], r[column]): cell(r) for r in records}, distinct(records, column)
    rows = [[name, *(cells.get((name, each), "") for each in columns)] for name in distinct(records, row)]
    return table([corner, *columns], rows)


def best_searches(records: Records) -> Records:
    """For each network and number of threads that both sides ran, each side's best run."""
    cells = []
    for network, threads in distinct(records, "network", "threads"):
        runs = [having(records, network=network, threads=threads, side=side) for side in ("cuda", "clpool")]
        if all(runs):
            cuda, ours = (max(side, key=lambda run: run["evaluations"]) for side in runs)
            cells.append({"cuda": cuda, "clpool": ours, "ratio": ours["evaluations"] / cuda["evaluations"]})
    return cells


def katago(records: Records) -> str:
    rows = [
        [
            cell["cuda"]["network"],
            cell["cuda"]["threads"],
            *(f"{number(cell[side]['evaluations'])} ({number(cell[side]['visits'])})" for side in ("cuda", "clpool")),
            f"{cell['ratio']:.2f}",
        ]
        for cell in best_searches(records)
    ]
    return table(["Network", "Search threads", "CUDA back end", "clpool", "Ratio"], rows)


def lc0_planes(records: Records) -> str:
    return grid(records, "Network", "network", "load", lambda r: f"{number(r['rate'])} ({r['rate'] / r['uint8']:.2f})")


def versus_torch(records: Records) -> str:
    ratios = [record["ratio"] for record in records]
    cells = grid(records, "Network", "network", "load", lambda r: f"{number(r['clpool'])} ({r['ratio']:.2f})")
    mean, lost = geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
    return f"{cells}\n\nThe geometric mean of the {len(ratios)} ratios is {mean:.2f}, and {lost} of them are below 1."


def attention(records: Records) -> str:
    rows = [[r["shape"], number(r["clpool"]), number(r["cudnn"]), f"{r['ratio']:.2f}"] for r in records]
    return table(["Positions x heads x tokens x channels", "clpool", "cuDNN", "Ratio"], rows)


def callers(records: Records) -> str:
    def cell(r: Record) -> str:
        gain = f", {r['rate'] / r['baseline']:.2f}" if "baseline" in r else ""
        return f"{number(r['rate'])} ({r['rate'] / r['batched']:.0%}{gain})"

    records = [record | {"callers": re.sub(r"^(1 \w+ \w+)s", r"\1", record["callers"])} for record in records]
    return grid(records, "Callers x positions", "callers", "network", cell)


def shared_module(records: Records) -> str:
    parts = []
    if actors := having(records, part="actors"):
        shared, *peers = actors
        rows = [[r["way"], number(r["rate"]), f"{shared['rate'] / r['rate']:.1f}"] for r in peers]
        heads = [f"{shared['actors']} actors of {shared['network']} have", "Positions a second", "Ratio"]
        parts.append(table(heads, [[shared["way"], number(shared["rate"]), ""], *rows]))
    for r in having(records, part="call"):
        shared_us, client_us = number(r["shared_us"]), number(r["client_us"])
        parts.append(f"A lone call takes {shared_us} us, against {client_us} us for `BlockingClient.forward`.")
    if league := having(records, part="league"):
        rows = [[r["rows"], number(r["one"]), number(r["many"]), f"{r['many'] / r['one']:.2f}"] for r in league]
        heads = ["Positions in a request", "One {network}".format_map(league[0]), f"{league[0]['players']} checkpoints"]
        parts.append(table([*heads, "Ratio"], rows, 0))
    return "\n\n".join(parts)


def startup(records: Records) -> str:
    keys = "first_result_seconds", "full_speed_seconds", "proportional_mb"
    rows = [[r["network"], r["caches"], *(number(r[key]) if key in r else "" for key in keys)] for r in records]
    return table(["Network", "Caches", "First result, s", "Full speed, s", "Host memory, MB"], rows, 2)


def swap(records: Records) -> str:
    keys = "seconds", "longest_gap_seconds"
    rows = [[r["network"], r["what"], *(number(r[key]) if key in r else "" for key in keys)] for r in records]
    return table(["Network", "What is swapped in", "Time, s", "Longest gap, s"], rows, 2)


def memory(records: Records) -> str:
    rows = [[r["network"], *(number(r[key]) for key in ("weights_mb", "host_mb", "device_mb"))] for r in records]
    return table(["Network", "Its float32 weights, MB", "On the host, MB", "On the device, MB"], rows)


def analysis(records: Records) -> str:
    keys = "weights_mb", "empty_peak_mb", "warm_peak_mb"
    rows = [[r["network"], *(number(r[key]) for key in keys)] for r in records]
    return table(["Network", "Its float32 weights, MB", "Peak with empty caches, MB", "With warm ones, MB"], rows)


def targets(records: Records) -> str:
    return grid(records, "Network", "network", "kernels", lambda r: number(r["rate"]))


def transformers(records: Records) -> str:
    rows = []
    for network in distinct(records, "network"):
        old, new = (having(records, network=network, kernels=way)[0]["rate"] for way in ("baseline", "auto"))
        rows.append([network, number(old), number(new), f"{new / old:.2f}"])
    return table(["Network", "The baseline", "clpool", "Ratio"], rows)


def devices(records: Records) -> str:
    (r,) = records
    share = r["rate"] / (r["devices"] * r["each"])
    row = [r["devices"], number(r["each"]), f"{number(r['rate'])} ({share:.0%})", r["failed_after_a_kill"]]
    return table(
        ["Devices", "Each could take", "Together they take", "Requests that fail when one is killed"], [row], 0
    )


def cpu(records: Records) -> str:
    peers, rows = distinct(records, "peer", "precision"), []
    for network, batch, runtime in sorted(distinct(records, "network", "batch", "runtime")):
        own = having(records, network=network, batch=batch, runtime=runtime)
        cells = [f"{number(r['rate'])} ({r['ratio']:.2f})" for r in own]
        rows.append([network, RUNTIMES.get(runtime, runtime), batch, number(own[0]["clpool"]), *cells])
    heads = ["Network", "clpool's runtime", "Batch", "clpool", *(f"{peer}, {precision}" for peer, precision in peers)]
    notes = [
        f"\n\n{peer}'s outputs in {precision} have a relative L2 error of up to {worst:.1%}."
        for peer, precision in peers
        if precision != "fp32" and (worst := max(r["error"] for r in having(records, peer=peer, precision=precision)))
    ]
    return table(heads, rows, 2) + "".join(notes)


WRITERS = (
    katago,
    lc0_planes,
    versus_torch,
    transformers,
    attention,
    callers,
    shared_module,
    startup,
    swap,
    memory,
    analysis,
    targets,
    devices,
    cpu,
)
TABLES = {writer.__name__: writer for writer in WRITERS} | {"versus_torch_others": versus_torch}


def section(name: str) -> str:
    """A benchmark's table, and then where and how it was measured."""
    if not (FOLDER / f"{name}.json").exists():
        return "This has not been measured for a release."
    run = read(name)
    machine = run["machine"]
    hardware = [machine["gpu"], f"{machine['cores']} cores of {machine['cpu'] or 'a CPU'}"]
    used = [*filter(None, hardware), *(f"{peer} {version}" for peer, version in run["software"].items())]
    command = f"\nThe command is `{run['command']}`." if run["command"] else ""  # an engine's is in the text
    code = f"clpool {run['release']}, commit {run['commit']}"
    return f"{TABLES[name](run['records'])}\n\nMeasured on {code}, with {', '.join(used)}.{command}"


def headlines() -> str:
    search, torch, module, on_cpu = runs = [read(name) for name in ("katago", "versus_torch", "shared_module", "cpu")]
    searches = [cell["ratio"] for cell in best_searches(search["records"])]
    ratios = [record["ratio"] for record in torch["records"]]
    others = geometric_mean(record["ratio"] for record in read("versus_torch_others")["records"])
    shared, *own = having(module["records"], part="actors")
    gain = shared["rate"] / max(record["rate"] for record in own)
    peers = []
    for peer, precision in distinct(on_cpu["records"], "peer", "precision"):
        against = [record["ratio"] for record in having(on_cpu["records"], peer=peer, precision=precision)]
        peers.append(f"{span(against)} times that of {peer} in {precision}")
    cores = on_cpu["machine"]["cores"]
    lines = [
        f"**KataGo's own search** evaluates {span(searches)} times as many positions a second on clpool as on its CUDA"
        f" back end, on an {search['machine']['gpu']}.",
        f"**Against PyTorch** with cuDNN and CUDA graphs, clpool runs at {geometric_mean(ratios):.2f} times the speed"
        f" on an {torch['machine']['gpu']}. That is the geometric mean of {len(ratios)} ratios, which range from"
        f" {span(ratios, 2)}. With other boards, widths and loads it is {others:.2f}.",
        f"**{shared['actors']} self-play actors** that share a module get {gain:.1f} times the best rate that they get"
        " from their own copies of it.",
        f"**On {cores} CPU core{'s' if cores > 1 else ''}**, clpool's speed in fp32 is {', and '.join(peers)}.",
    ]
    notes = ["" if run["release"] == RELEASE else f" This was measured on {run['release']}." for run in runs]
    return "\n".join(
        textwrap.fill(line + note, 120, initial_indent="- ", subsequent_indent="  ")
        for line, note in zip(lines, notes, strict=True)
    )


def filled(page: Path) -> str:
    def part(match: re.Match[str]) -> str:
        return f"{match[1]}\n\n{headlines() if match[2] == 'headlines' else section(match[2])}\n\n<!-- end -->"

    return re.sub(r"(<!-- figures: (\w+) -->).*?<!-- end -->", part, page.read_text("utf-8"), flags=re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="new results, to copy into docs/figures first")
    files = parser.parse_args().files
    if unknown := [str(file) for file in files if file.stem not in TABLES]:
        parser.error(f"expected files named after one of {', '.join(TABLES)}; got {', '.join(unknown)}")
    for file in files:
        shutil.copyfile(file, FOLDER / f"{file.stem}.json")
    for page in PAGES:
        page.write_text(filled(page), "utf-8")


if __name__ == "__main__":
    main()
