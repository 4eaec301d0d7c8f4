"""Writes clients/c/clpool.h, the single file that engines include, from clients/c/parts."""

import re
from pathlib import Path

HEADER = Path(__file__).resolve().parents[1] / "clients" / "c" / "clpool.h"
PARTS = HEADER.with_name("parts")
NOTICE = "/* scripts/amalgamate.py writes this file from clients/c/parts. Make changes there. */\n"


def amalgamate() -> str:
    outline = (PARTS / "clpool.h").read_text("utf-8")
    return NOTICE + re.sub(
        r'^#include "(.+)"\n', lambda line: (PARTS / line[1]).read_text("utf-8"), outline, flags=re.M
    )


if __name__ == "__main__":
    HEADER.write_text(amalgamate(), "utf-8", newline="\n")
