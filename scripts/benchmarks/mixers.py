#!/usr/bin/env python3
"""Time each recurrence, forward and backward, beside Transformers' fallback, SDPA and fla-core."""

import argparse

from tokenmill.scripts.measure.mixers import compare

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "lengths", nargs="*", type=int, default=[2048, 4096, 8192, 16384], metavar="LENGTH"
    )
    compare(parser.parse_args().lengths)
