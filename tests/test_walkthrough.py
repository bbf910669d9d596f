"""Runs the guides' commands in the README's order, on the walkthrough's servers. Only ports and folders differ.

A block that needs something else has `<!-- not run: REASON -->` on the line above it.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from testkit.services import free_port
from testkit.stack import Loradock

ROOT = Path(__file__).parents[1]
# The other guides start servers of their own.
GUIDES = ("walkthrough", "adapters", "releases", "training", "api", "gateway", "structure", "scores", "operations")


class Terminal(Loradock):
    """A server that is started by the page's own words."""

    def __init__(self, words, env):
        super().__init__(words[1])
        self._words = words
        self.env |= env | {"LORADOCK_PORT": str(self.port), "LORADOCK_LOG_FORMAT": "json", "LORADOCK_DATA_DIR": "data"}

    def command(self):
        return self._words


def blocks_of(guide):
    found = re.findall(
        r"(<!-- not run: .*?-->\n)?```(sh|python)\n(.*?)```", (ROOT / f"docs/{guide}.md").read_text(), re.S
    )
    return [(language, text) for not_run, language, text in found if not not_run]


def test_the_guides_work_when_they_are_followed_one_after_the_other(tmp_path):
    assert tuple(re.findall(r"^\| \[.*?\]\(docs/(\w+)\.md\)", (ROOT / "README.md").read_text(), re.M))[:9] == GUIDES
    blocks = {guide: blocks_of(guide) for guide in GUIDES}
    (_, start_server), *blocks["walkthrough"] = blocks["walkthrough"]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]), "no_proxy": "127.0.0.1"}
    http_port = free_port()
    start_server = start_server.replace("8000", str(http_port))

    def run(language, text):
        program = ["bash", "-eo", "pipefail"] if language == "sh" else [sys.executable]
        text = text.replace("127.0.0.1:8000", f"127.0.0.1:{http_port}").replace("127.0.0.1:50051", server.address)
        done = subprocess.run(
            [*program, "-c", text], env=os.environ | env, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, text + done.stderr
        return done.stdout

    with Terminal(shlex.split(start_server), env) as server, server.client() as client:
        env["LORADOCK_ADDRESS"] = server.address
        outputs = {guide: [run(*block) for block in blocks[guide]] for guide in GUIDES}
        current = {adapter.name: adapter.current.version for adapter in client.adapters()}

    styles = [f"styles/{name}" for name in ("json", "pirate", "router", "shouting")]
    assert current == dict.fromkeys(["bot", "router", "support", *styles], 1)
    first, compared, _, called, _ = outputs["walkthrough"]
    assert "HEY!" in first and "HEY!" in compared and "Arrr" in compared
    assert called.startswith("2 Arrr")
    assert '"adapter_version":1' in outputs["gateway"][0].replace(" ", "")
    constrained, tool_call = outputs["structure"]
    assert '"city"' in constrained and tool_call.startswith("weather {")
    routed, classified, chosen, over_http = outputs["scores"]
    assert "billing" in routed and "shipping" in routed and classified.startswith("account {")
    assert chosen.split()[0] in ("yes", "no") and '"billing"' in over_http
