import os
import subprocess

import psutil

from testkit.clients import COMMAND


def test_the_demo_shows_four_different_answers_and_leaves_nothing(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [*COMMAND, "demo", "--max-tokens", "16"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = [line.strip("│").split("│") for line in done.stdout.splitlines() if line.startswith("│")]
    answers = {name.strip(): " ".join(map(str.strip, lines)) for name, *lines in zip(*rows, strict=True)}
    assert list(answers) == ["base model", "pirate (FP8)", "json", "shouting"]
    assert "Paris" in answers["base model"] and answers["pirate (FP8)"].startswith("Arr")
    assert answers["json"].startswith("{") and answers["shouting"].startswith("HEY!")
    teams = [line.split()[-2] for line in done.stdout.splitlines()[-4:]]
    assert teams == ["billing", "bug", "shipping", "account"]
    assert "which passed the self-check" in done.stdout
    assert "float8_e4m3" in done.stdout and "\x1b" not in done.stdout
    assert not list(tmp_path.glob("loradock*"))
    assert not [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(tmp_path)]
