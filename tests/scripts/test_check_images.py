"""The reader of Dockerfiles behind scripts/check_images. The script itself takes minutes, and root."""

import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

READER = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check_images/dockerfile.py"))


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.sampled_from(["pip", "&&", "a=b"]), st.sampled_from([" ", " \\\n", " \\\n# note\n"]))))
def test_a_command_keeps_its_words_however_it_is_wrapped(pieces):
    command = "".join(word + gap for word, gap in pieces)
    stages = READER["read_stages"](f"FROM image AS one\nRUN --mount=from=x {command}end\n")
    (run,) = stages["one"].instructions
    assert run.flags == {"mount": "from=x"}
    assert run.text.split() == [*(word for word, _ in pieces), "end"]


@pytest.mark.parametrize("line", ["ARG x", "COPY --from=one a b"])
def test_what_would_be_skipped_is_refused(line):
    with pytest.raises(ValueError, match="not supported"):
        READER["read_stages"](f"FROM image AS one\n{line}\n")


def test_the_context_has_only_what_the_last_matching_rule_lets_through(tmp_path):
    (tmp_path / ".dockerignore").write_text("*\n!source\n!deploy/check.py\n**/__pycache__\n")
    for name in ("keys.json", "source/a.py", "source/b/__pycache__/a.pyc", "deploy/check.py", "deploy/other.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert READER["context_files"](tmp_path) == [Path("deploy/check.py"), Path("source/a.py")]
