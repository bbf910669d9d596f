"""Brings .venv up to date with pyproject.toml and constraints.txt, for the Makefile.

It runs before anything is installed, so this folder uses only the standard library.
"""

import argparse
import os
import signal
import subprocess
import sys
import time

import environment
from failure import explain
from progress import Display, Progress

POLL_SECONDS = 0.2


def install(extras: list[str], goal: str) -> None:
    if environment.is_other_python():
        environment.create()
    elif environment.has(extras):
        return
    elif not environment.has_pip():
        environment.create()

    print(f"Installing loradock[{','.join(extras)}] into .venv.")
    if not any(package.name.startswith("torch-") for package in environment.packages()):
        print("With torch's CUDA libraries, that is a download of about 3 GB.")
    with environment.changing(extras), Display(sys.stdout) as display:
        if not _run_pip(extras, display):
            display.clear()
            sys.exit(explain(goal))
    print(f"Installed in {display.elapsed()}.")


def _run_pip(extras: list[str], display: Display) -> bool:
    command = [
        *environment.PIP,
        "install",
        "--only-binary=:all:",  # building torch or grpcio from source would take hours, and then fail
        "--no-compile",  # compiling takes most of pip's time, and most of what it compiles is never imported
        "--progress-bar=off",
        "--constraint=constraints.txt",
        f"--editable=.[{','.join(extras)}]",
    ]
    # The downloads go where their size can be watched, and where they fit: /tmp is often small.
    variables = os.environ | {"TMPDIR": str(environment.DOWNLOADS.absolute()), "PYTHONUNBUFFERED": "1"}
    progress = Progress()
    with (
        environment.LOG.open("w") as log,
        subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as pip,
    ):
        try:
            while pip.poll() is None:
                display.show(progress.describe())
                time.sleep(POLL_SECONDS)
        finally:
            pip.terminate()
            pip.wait()
    return pip.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--goal", default="install", help="the make target to name in advice")
    parser.add_argument("extras", nargs="+")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        install(arguments.extras, arguments.goal)
    except KeyboardInterrupt:
        sys.exit(f"The install was interrupted: 'make {arguments.goal}' takes it up again.")


if __name__ == "__main__":
    main()
