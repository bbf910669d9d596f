import json
import shutil

import pytest

from loradock.formats.packed import read_packed
from loradock.formats.profile import TextProfile


class Texts:
    """The `plain` adapter on a copy of its base, with text files to put into either folder."""

    def __init__(self, bench, folder):
        self.bench = bench
        self.base = bench.base = shutil.copytree(bench.base, folder / bench.base.name)
        self.tokenizer = json.loads((self.base / "tokenizer.json").read_text())

    def change_base(self, files):
        """None removes a file."""
        for name, content in files.items():
            (self.base / name).unlink(missing_ok=True)
            if content is not None:
                (self.base / name).write_bytes(_encoded(content))

    def profile(self, files, **options):
        """The report is left in `verdict` and `warnings`."""
        self.bench.extra_files = {name: _encoded(content) for name, content in files.items()}
        self.verdict = self.bench.pack(**options)
        self.warnings = " ".join(self.verdict.warnings)
        stored = read_packed(self.bench.packed).profile
        return TextProfile.decode(stored) if stored else TextProfile()

    def refusal(self, files, reason):
        self.bench.extra_files = {name: _encoded(content) for name, content in files.items()}
        return self.bench.refusal(reason)


def _encoded(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


@pytest.fixture
def texts(plain, tmp_path):
    return Texts(plain, tmp_path)
