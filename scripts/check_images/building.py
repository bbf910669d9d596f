"""Carries out a Dockerfile's stages, each in a copy of the stage that it starts from."""

import json
import shlex
import shutil
from pathlib import Path

from dockerfile import Instruction, Stage, context_files
from image import Image


class Builder:
    def __init__(self, stages: dict[str, Stage], context: Path, first_image: Image, folder: Path) -> None:
        self._stages = stages
        self._context = context
        self._files = context_files(context)
        self._folder = folder
        self._built = {next(iter(stages.values())).parent: first_image}

    def build(self, name: str) -> Image:
        if name not in self._built:
            stage = self._stages[name]
            image = self.build(stage.parent).copy_to(self._folder / f"stage-{name}")
            for instruction in stage.instructions:
                print(f"== [{name}] {instruction.keyword} {instruction.text}", flush=True)
                self._apply(instruction, image)
            self._built[name] = image
        return self._built[name]

    def _apply(self, instruction: Instruction, image: Image) -> None:
        text = instruction.text
        match instruction.keyword:
            case "ENV":
                image.env.update(pair.split("=", 1) for pair in shlex.split(text))
            case "WORKDIR":
                image.path(text).mkdir(parents=True, exist_ok=True)
                image.workdir = text
            case "USER":
                image.user = int(text)
            case "ENTRYPOINT":
                image.entrypoint = json.loads(text)
            case "COPY":
                self._copy(instruction, image)
            case "RUN":
                image.run_online(["/bin/sh", "-c", text], self._mounts(instruction))
            case "CMD":
                pass  # every service in compose.yaml has a command of its own

    def _copy(self, instruction: Instruction, image: Image) -> None:
        source, destination = instruction.text.split()
        files = [file for file in self._files if file.is_relative_to(source)]
        if not files:
            raise ValueError(f"COPY finds no {source} in the build context. Is it in .dockerignore?")
        for file in files:
            target = image.path(destination) / file.relative_to(source)
            if file == Path(source) and destination.endswith("/"):
                target /= file.name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self._context / file, target)
            if mode := instruction.flags.get("chmod"):
                target.chmod(int(mode, 8))

    def _mounts(self, instruction: Instruction) -> list[str]:
        if "mount" not in instruction.flags:
            return []
        mount = dict(pair.split("=") for pair in instruction.flags["mount"].split(","))
        source = self.build(mount["from"]).path(mount["source"])
        return ["--ro-bind", str(source), mount["target"]]
