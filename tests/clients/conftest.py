"""One real model behind one gateway, and the environment that holds other people's clients."""

import os
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest

from testkit.clients import SMOLLM, Gateway
from testkit.programs import TOOLS
from testkit.stack import Serve

EXAMPLES = Path(__file__).parents[2] / "examples/adapters"

# No telemetry and no look-ups: the clients talk to the gateway alone, and find the model in the hub's cache.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    """It serves SmolLM2, whose template ignores tools, and the adapter `agent`, which brings Qwen's."""
    agent = shutil.copytree(EXAMPLES / "pirate", tmp_path_factory.mktemp("adapters") / "agent")
    (agent / "chat_template.jinja").write_bytes((files("trl") / "chat_templates/qwen2_5.jinja").read_bytes())
    with Serve(SMOLLM, dtype="float32", max_model_len=1024) as server, Gateway(server.address) as gateway:
        with server.client() as client:
            client.upload("agent", agent)
        yield gateway


@pytest.fixture(scope="session")
def environment():
    if named := os.environ.get("CLIENTS_VENV"):
        return Path(named)
    if not (TOOLS / "clients/installed").exists():
        pytest.skip("Other people's clients are missing. Run `make clients`.")
    return TOOLS / "clients"


@pytest.fixture
def run(environment, tmp_path):
    """Runs one of that environment's programs, and returns what it printed."""

    def run(program, *arguments):
        variables = os.environ | OFFLINE | {"OPENAI_API_KEY": "none", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
        variables.pop("PYTHONPATH", None)
        command = [environment / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
        return done.stdout

    return run
