"""Ways to call a server: the command, a gateway, and the model and request that most calls use."""

import sys

from testkit.stack import Loradock

COMMAND = [sys.executable, "-m", "loradock_cli"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


class Gateway(Loradock):
    def __init__(self, address, env=None, **flags):
        super().__init__("gateway", address=address, metrics_port=None, **flags)
        self.env |= env or {}
        self.url = f"http://{self.address}"

    def openai(self, key):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
