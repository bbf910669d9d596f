"""Runs benchmarks, each in a process of its own, and exits 1 if any fails or misses a target."""

import argparse
import subprocess
import sys

import torch

from benchmarks.report import machine

GPU = ("engine", "experts", "kernels", "serving", "host", "constraints", "ranks", "activated", "states")
CPU = (
    "serving",
    "host",
    "constraints",
    "ranks",
    "activated",
    "states",
    "speculation",
    "cpu",
    "scores",
    "accuracy",
    "store",
    "pushes",
    "affinity",
)


def main() -> None:
    known = sorted(
        {*GPU, *CPU, "families", "images", "llama_cpp", "memory", "neighbours", "races", "smoke", "soak", "tune"}
    )
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    usual = f"Default: {', '.join(GPU)} with a GPU; {', '.join(CPU)} without."
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Any of {', '.join(known)}. {usual}")
    names = parser.parse_args().names or (GPU if torch.cuda.is_available() else CPU)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(known)}")
    print(machine(), flush=True)
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            failed.append(name)
    sys.exit(f"\nFailed, or missed a target: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
