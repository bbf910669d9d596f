"""The commands of docs/walkthrough.md, as a reader's shell runs them. Only the ports and the data's folder differ."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from testkit.stack import Loradock

ROOT = Path(__file__).parents[1]


class Terminal(Loradock):
    """A server that is started by the page's own words."""

    def __init__(self, words, env):
        super().__init__(words[1])
        self._words = words
        self.env |= env | {"LORADOCK_PORT": str(self.port), "LORADOCK_LOG_FORMAT": "json", "LORADOCK_DATA_DIR": "data"}

    def command(self):
        return self._words


def test_each_step_works_and_the_client_gets_the_promoted_version():
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text(), re.DOTALL)
    env = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    outputs = []
    with ExitStack() as terminals:
        server = terminals.enter_context(Terminal(shlex.split(blocks[0][1]), env))
        env["LORADOCK_ADDRESS"] = server.address
        gateway = terminals.enter_context(Terminal(shlex.split(blocks[1][1]), env))
        for language, text in blocks[2:]:
            program = ["bash", "-eo", "pipefail"] if language == "sh" else [sys.executable]
            command = [*program, "-c", text.replace("127.0.0.1:8000", gateway.address)]
            done = subprocess.run(command, env=os.environ | env, cwd=ROOT, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            outputs.append(done.stdout)
        with server.client() as client:
            assert client.resolve("bot").version == 1
    first, compared, _, called, _ = outputs
    assert "HEY!" in first and "HEY!" in compared and "Arrr" in compared
    assert called.startswith("2 Arrr")
