"""The example of reinforcement learning, as a user runs it."""

import re
import subprocess
import sys
from statistics import fmean

import pytest

from testkit.clients import SMOLLM
from testkit.stack import Serve


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_reward_rises_and_three_versions_stay(pytestconfig):
    with Serve(SMOLLM, kv_cache_size="512MiB") as server, server.client() as client:
        command = [sys.executable, pytestconfig.rootpath / "examples/reinforce.py", "--address", server.address]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        print(output)
        assert len(client.get("plain").versions) == 3
    rewards = [float(reward) for reward in re.findall(r"mean reward of ([0-9.]+)", output)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3
