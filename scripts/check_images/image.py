"""An image as a folder, and the bubblewrap command that runs a program in it."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_SHARED_MEMORY = 64 << 20  # as Docker gives a container
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs/ca-certificates.crt")
_NETWORK_VARIABLES = ("PIP_", "HF_HUB_", "SSL_CERT_FILE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


@dataclass
class Image:
    root: Path
    env: dict[str, str] = field(default_factory=lambda: {"PATH": _PATH, "LANG": "C.UTF-8"})
    user: int = 0
    workdir: str = "/"
    entrypoint: list[str] = field(default_factory=list)

    def copy_to(self, root: Path) -> "Image":
        subprocess.run(["cp", "--archive", "--reflink=auto", self.root, root], check=True)
        return replace(self, root=root, env=dict(self.env))

    def path(self, inside: str) -> Path:
        return self.root / inside.lstrip("/")

    def command(
        self,
        words: Sequence[str],
        env: Mapping[str, str],
        mounts: Sequence[str],
        shared_memory: int = _DEFAULT_SHARED_MEMORY,
    ) -> list[str]:
        """The program sees the image, `mounts` (bubblewrap's options) and `env`, and nothing else of this machine."""
        command = ["bwrap", "--die-with-parent", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        command += ["--bind", str(self.root), "/", "--dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys"]
        command += ["--perms", "1777", "--size", str(shared_memory), "--tmpfs", "/dev/shm"]
        command += [*mounts, "--chdir", self.workdir, "--clearenv"]
        for name, value in {"HOME": self._home(), **self.env, **env}.items():
            command += ["--setenv", name, value]
        return [*command, "setpriv", f"--reuid={self.user}", f"--regid={self.user}", "--clear-groups", *words]

    def run_online(self, words: Sequence[str], mounts: Sequence[str]) -> None:
        """With this machine's way to the package indexes and the hub."""
        env = {name: value for name, value in os.environ.items() if name.upper().startswith(_NETWORK_VARIABLES)}
        wheel_folders = [place for place in env.get("PIP_FIND_LINKS", "").split() if Path(place).is_dir()]
        for path in (*_NETWORK_FILES, *wheel_folders):
            mounts = [*mounts, "--ro-bind", path, path]
        subprocess.run(self.command(words, env, mounts), check=True)

    def _home(self) -> str:
        accounts = (line.split(":") for line in self.path("/etc/passwd").read_text().splitlines())
        return next((fields[5] for fields in accounts if int(fields[2]) == self.user), "/")
