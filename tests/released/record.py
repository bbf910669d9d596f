"""Writes records/ from a checkout of a release:

    PYTHONPATH=RELEASE:RELEASE/kernels .venv/bin/python tests/released/record.py

Run it after a release, to add what that one brought. Its diff must then only add lines.
"""

import sys
import tempfile
import types
from pathlib import Path


def main():
    # `tests` is the release's, whose helpers fit its engine. Only this folder comes from here.
    package = types.ModuleType("tests.released")
    package.__path__ = [str(Path(__file__).resolve().parent)]
    sys.modules[package.__name__] = package

    import loradock
    from tests.released import facts, made_up, numerics, served

    print(f"Recording {Path(loradock.__file__).parents[1]}.")
    with tempfile.TemporaryDirectory() as folder:
        for describe in (numerics.digests, numerics.answers):
            found = {}
            for base in made_up.BASES:
                found |= describe(base, Path(folder, describe.__name__, base))
            facts.write(describe.__name__, found)
        with served.serve(Path(folder)) as client:
            facts.write("served_answers", served.answers(client))


if __name__ == "__main__":
    main()
