"""The `clpool` command. Each subcommand is a function in a module of the same name."""

import sys

from clpool.ipc.subprocess import freeze_support


def main() -> None:
    """Exits with 1 after a failure, 2 after a wrong command line, and 130 after Ctrl-C."""
    freeze_support()
    try:
        from clpool.cli.app import execute  # here, since the imports take long enough to meet a Ctrl-C

        status = execute()
    except* KeyboardInterrupt:
        status = 130
    sys.exit(status)
