"""The real trials of a report, with a driver that ends the process on the fused kernels."""

import os

from clpool.device import report


def main(channel):
    real = report._try

    def attempt(backend, variant, *rest):
        if not variant.quick:
            os.write(2, b"/home/some one/.cache/kernel.so: driver bug\n")
            os._exit(3)
        return real(backend, variant, *rest)

    report._try = attempt
    report.main(channel)
