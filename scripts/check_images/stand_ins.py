"""Stand-ins for other people's images: a minimal Debian, with conda-forge's packages in /usr/local."""

import os
import re
import subprocess
from functools import cached_property
from pathlib import Path

from image import Image

_PYTHON_IMAGE = re.compile(r"python:(?P<version>\d+\.\d+)\.\d+-slim-(?P<suite>[a-z]+)")
_SLIM_PACKAGES = "ca-certificates,netbase,tzdata"  # what the slim image adds to Debian, beside Python's libraries
_REDIS_USER = 999


class StandIns:
    def __init__(self, folder: Path, python_image: str, python_version: str | None) -> None:
        match = _PYTHON_IMAGE.fullmatch(python_image)
        if not match:
            raise ValueError(f"there is no stand-in for the image {python_image}")
        self._folder = folder
        self._suite = match["suite"]
        self._python_version = python_version or match["version"]

    def install_tools(self) -> Path:
        """The folder that has bwrap and docker-compose."""
        self._conda(self._folder / "tools", "bubblewrap", "docker-compose")
        return self._folder / "tools/bin"

    def python(self) -> Image:
        return self._debian_with("python", f"python={self._python_version}", "pip")

    def service(self, name: str) -> Image:
        if name.startswith("chrislusf/seaweedfs:"):
            image = self._debian_with("seaweedfs", f"seaweedfs>={name.partition(':')[2]}", "wget")
            image.entrypoint = ["weed"]
        elif name.startswith("redis:"):
            image = self._debian_with("redis", "redis-server")
            image.user = _REDIS_USER
        else:
            raise ValueError(f"there is no stand-in for the image {name}")
        image.path("/data").mkdir()
        os.chown(image.path("/data"), image.user, image.user)
        return image

    @cached_property
    def _debian(self) -> Image:
        unpacked = self._folder / "debootstrap"
        unpacked.mkdir()
        subprocess.run(["apt-get", "download", "debootstrap"], cwd=unpacked, check=True)
        subprocess.run(["dpkg-deb", "--extract", next(unpacked.glob("*.deb")), unpacked], check=True)
        root = self._folder / "debian"
        command = [unpacked / "usr/sbin/debootstrap", "--variant=minbase", f"--include={_SLIM_PACKAGES}"]
        subprocess.run(
            ["unshare", "--mount", *command, self._suite, root],  # its mounts end with it
            env=os.environ | {"DEBOOTSTRAP_DIR": str(unpacked / "usr/share/debootstrap")},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return Image(root)

    def _debian_with(self, name: str, *packages: str) -> Image:
        image = self._debian.copy_to(self._folder / f"stand-in-{name}")
        prefix = image.path("/usr/local")
        prefix.rename(image.path("/usr/local.empty"))
        self._conda(prefix, "--relocate-prefix", "/usr/local", "--always-copy", *packages)
        return image

    def _conda(self, prefix: Path, *arguments: str) -> None:
        home = str(self._folder / "conda")  # for its package cache and its list of environments
        env = os.environ | {"HOME": home, "MAMBA_ROOT_PREFIX": home, "CONDA_PKGS_DIRS": f"{home}/pkgs"}
        command = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run([*command, "--prefix", prefix, *arguments], env=env, check=True)
