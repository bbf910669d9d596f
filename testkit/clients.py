"""Ways to call a server: the command, a gateway, and the model and request that most calls use."""

import os
import sys

from testkit.stack import Loradock

COMMAND = [sys.executable, "-m", "loradock_cli"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


class Gateway(Loradock):
    def __init__(self, address, env=None, **flags):
        super().__init__("gateway", address=address, metrics_port=None, **flags)
        self.env |= env or {}

    def command(self):
        """scripts/check_floors.py names another environment's Python."""
        return [os.environ.get("TESTKIT_GATEWAY_PYTHON", sys.executable), *super().command()[1:]]

    @property
    def url(self):
        return f"{'https' if self.flags.get('tls_cert') else 'http'}://{self.address}"
