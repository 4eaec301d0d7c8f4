"""Loads altered network files of every format, under caps on memory and time. Each must run or raise NetworkError.

    python scripts/fuzz_readers.py --seeds 5000

It needs Linux and the test extra. It keeps each file that goes wrong, and then exits with 1.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.formats.fuzzing import KINDS, capped_reader, fuzz


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kind", action="append", choices=list(KINDS), help="may be repeated; by default, all")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=2000, help="how many files of each kind to try")
    args = parser.parse_args()
    failed = False
    with capped_reader() as read:
        for kind in args.kind or KINDS:
            folder = Path(tempfile.mkdtemp(prefix=f"clpool-fuzz-{kind}-"))
            counts, failures = fuzz(read, KINDS[kind](folder), folder, range(args.first, args.first + args.seeds))
            for path, failure in failures.items():
                print(f"{path}: {failure}")
            print(f"{kind}: {counts['loaded']} loaded, {counts['refused']} refused, {len(failures)} wrong", flush=True)
            failed |= bool(failures)
            if not failures:
                shutil.rmtree(folder)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
