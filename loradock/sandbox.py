"""Runs a function on a tenant's program, such as a chat template, in a process with limits on time and memory.

Arguments and results cross as lines of JSON, so nothing that the process writes is ever unpickled.
"""

import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

MAX_SECONDS = 2.0  # of processor time, so that a busy machine fails no call
MAX_MEMORY = 512 << 20
_MAX_MESSAGE_LENGTH = 1000


class ProgramFailed(Exception):
    """The function raised. The message is that of its error."""


class LimitReached(Exception):
    """The message completes a sentence about the program, as in "takes over 2 s"."""


class Sandbox:
    """For one thread at a time. The process starts with the first call, and again after it has reached a limit."""

    def __init__(self, seconds: float = MAX_SECONDS, memory: int = MAX_MEMORY, files: Sequence[int] = ()) -> None:
        """The process inherits the descriptors `files`."""
        self.aborted = False
        self._seconds = seconds
        self._memory = memory
        self._files = files
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def call(self, function: Callable[..., Any], *arguments: object, seconds: float | None = None) -> Any:
        """`function` must be at the top of its module. `seconds` replaces the sandbox's limit for this call."""
        seconds = seconds or self._seconds
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            self._process = _start(self._memory, self._files)
        process = self._process
        if self.aborted:
            raise LimitReached("was stopped")
        assert process.stdin and process.stdout
        request = json.dumps([f"{function.__module__}:{function.__name__}", arguments, seconds])
        with suppress(BrokenPipeError):
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline(MAX_MEMORY)
        if not line.endswith(b"\n"):
            process.kill()
            if process.wait() == -signal.SIGPROF:
                raise LimitReached(f"takes over {seconds:g} s")
            if self.aborted:
                raise LimitReached("was stopped")
            raise LimitReached(f"needs over {self._memory >> 20} MiB of memory, or is nested too deeply")
        succeeded, result = json.loads(line)
        if not succeeded:
            raise ProgramFailed(result)
        return result

    def abort(self) -> None:
        """Makes the call in progress fail, and every later one until `close`. Any thread may call it."""
        self.aborted = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self._end_process()
        self.aborted = False

    def _end_process(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def _start(memory: int, files: Sequence[int]) -> "subprocess.Popen[bytes]":
    # It inherits no keys. Templates may print the date.
    inherited = {name: os.environ[name] for name in ("TZ", "LD_LIBRARY_PATH") if name in os.environ}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "loradock.sandbox", str(memory)],
        env=inherited | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=files,
        start_new_session=True,  # Ctrl-C is for the server, which then drains
    )


def _serve(memory: int) -> None:
    """Until standard input closes, as it does when the server dies."""
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        name, arguments, seconds = json.loads(line)
        function = pkgutil.resolve_name(name)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal kills, even in the middle of native code
        try:
            reply = [True, function(*arguments)]
        except MemoryError:
            return
        except BaseException as error:  # a panic in Rust, as from a pattern that backtracks too far, is no Exception
            reply = [False, (str(error) or type(error).__name__)[:_MAX_MESSAGE_LENGTH]]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
