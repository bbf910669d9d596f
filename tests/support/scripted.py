"""An executor that follows a script, for what a real one cannot be made to do on cue."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from loradock.errors import LoradockError
from loradock.rpc import SERVER_OPTIONS, to_status
from loradock.v1 import executor_pb2 as pb
from loradock.v1.executor_pb2_grpc import ExecutorServiceServicer, add_ExecutorServiceServicer_to_server

HANG = object()


class ScriptedExecutor(ExecutorServiceServicer):
    """Each call takes the next script: a list of texts or messages to send, errors to raise, and HANG.

    A script may also be a function that makes such a list from the request.
    """

    def __init__(self):
        self.scripts = []
        self.adapter = {}  # the fields that name the adapter in a reply, or in a stream's first message
        self.calls = []  # (request, metadata)
        self.status = pb.GetStatusResponse(executor=pb.ExecutorStatus(ready=True, model_id="base"))
        self.hanging, self.cancelled = threading.Event(), threading.Event()
        self._server = grpc.server(ThreadPoolExecutor(4), options=SERVER_OPTIONS)
        add_ExecutorServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def play(self, *scripts, **adapter):
        self.scripts = list(scripts)
        self.adapter = adapter
        self.calls = []
        self.hanging.clear()
        self.cancelled.clear()

    def _follow(self, request, context):
        self.calls.append((request, dict(context.invocation_metadata())))
        script = self.scripts.pop(0)
        for step in script(request) if callable(script) else script:
            if isinstance(step, LoradockError):
                context.abort_with_status(to_status(step))
            elif step is HANG:
                context.add_callback(self.cancelled.set) or self.cancelled.set()
                self.hanging.set()
                self.cancelled.wait()
            else:
                yield step

    def Generate(self, request, context):
        steps = list(self._follow(request, context))
        if steps and isinstance(steps[0], pb.GenerateResponse):
            return steps[0]
        return pb.GenerateResponse(choices=[pb.Choice(text="".join(steps))], **self.adapter)

    def GenerateStream(self, request, context):
        adapter = self.adapter
        for step in self._follow(request.request, context):
            is_text = isinstance(step, str)
            yield pb.GenerateStreamResponse(choices=[pb.Choice(text=step)], **adapter) if is_text else step
            adapter = {}

    def GetStatus(self, request, context):
        return self.status

    def PinAdapter(self, request, context):
        list(self._follow(request, context))
        return pb.PinAdapterResponse()

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()
