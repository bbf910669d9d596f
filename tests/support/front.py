"""The front's reading of requests, without a server or an engine."""

from gpu_executor.front.service.prompts import PromptReader
from gpu_executor.front.service.requests import RequestReader
from gpu_executor.front.service.structures import StructureReader
from gpu_executor.front.text.sandboxes import Sandboxes
from loradock.serving import logs
from loradock.v1.executor_pb2 import GenerateRequest


class Reader:
    def __init__(self, text, max_model_len=100):
        self.text = text
        self.sandboxes = Sandboxes()
        prompts = PromptReader(max_model_len, None, self.sandboxes)
        self._requests = RequestReader(prompts, StructureReader(prompts, self.sandboxes))

    async def read(self, request, text=None, tenant="default"):
        logs.tenant.set(tenant)
        return await self._requests.read(request, tenant, text or self.text)

    async def chat(self, messages, text=None, tenant="default", **fields):
        """The prompt's token ids."""
        return (await self.read(GenerateRequest(chat={"messages": messages, **fields}), text, tenant)).prompt
