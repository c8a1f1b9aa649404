"""Runs the benchmarks of docs/performance.md, with durability on. Run it on a quiet machine."""

import argparse
import sys
import tempfile
from pathlib import Path

import agent
import manifests
import packing
import pushes
import scale
import steady
import storing
import timing

# Each part is called with a folder to work in and the options, and prints what it measured.
PARTS = {
    part.__name__: part
    for module in (storing, packing, scale, pushes, manifests, agent, steady)
    for part in module.PARTS
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", help="where to work: a real disk with 50 GB free")
    storing.add_options(parser)
    packing.add_options(parser)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {min(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    work = Path(tempfile.mkdtemp(prefix="runstow-bench-", dir=options.dir or "/var/tmp")).resolve()
    try:
        for name in options.parts or PARTS:
            PARTS[name](work, options)
    finally:
        timing.remove(work)


if __name__ == "__main__":
    main()
