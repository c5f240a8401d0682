"""Replays deploy/docker/Dockerfile in clean roots, for want of a container engine."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass, field

from tests.deploy.packaging.roots import Root, share_compiler_cache
from tests.support.processes import ROOT

DOCKERFILE = ROOT / "deploy/docker/Dockerfile"
# What the base image has dpkg leave out, as far as it concerns Anyshard's packages.
SLIM_FILTERS = "path-exclude /usr/share/doc/*\npath-include /usr/share/doc/*/copyright\n"


def read_stages():
    """From each stage's name to its base and its (instruction, argument) pairs."""
    stages = {}
    for line in DOCKERFILE.read_text().replace("\\\n", "").splitlines():
        if not line or line.startswith("#"):
            continue
        instruction, argument = line.split(maxsplit=1)
        if instruction == "FROM":
            base, _, name = argument.split()
            steps = []
            stages[name] = (base, steps)
        else:
            steps.append((instruction, argument))
    return stages


@dataclass
class Image:
    root: Root
    entry_point: list[str] = field(default_factory=list)


class Builder:
    """Knows the instructions that the Dockerfile uses, and fails on any other."""

    def __init__(self, base, context, folder, arguments):
        self._context = context
        self._folder = folder
        self._arguments = arguments
        self._stages = read_stages()
        slim = base.copy(folder / "slim")
        (slim / "etc/dpkg/dpkg.cfg.d/docker").write_text(SLIM_FILTERS)
        self._images = {"debian:12-slim": Image(slim)}

    def build(self, name):
        if name not in self._images:
            base, steps = self._stages[name]
            parent = self.build(base)
            image = Image(parent.root.copy(self._folder / name), parent.entry_point)
            for instruction, argument in steps:
                self._apply(image, instruction, argument)
            self._images[name] = image
        return self._images[name]

    def _apply(self, image, instruction, argument):
        root = image.root
        match instruction:
            case "WORKDIR":
                (root / argument).mkdir(parents=True, exist_ok=True)
                root.folder = argument
            case "ENV":
                root.env |= dict(pair.split("=", 1) for pair in shlex.split(argument))
            case "ARG":
                name, default = argument.split("=", 1)
                root.env[name] = self._arguments.get(name, default)
            case "COPY":
                self._copy(root, *argument.split())
            case "RUN":
                self._run(root, argument)
            case "ENTRYPOINT":
                image.entry_point = json.loads(argument)
            case _:
                assert instruction in ("CMD", "EXPOSE", "VOLUME")

    def _copy(self, root, *words):
        *_, pattern, target = words
        origin = self._context
        if words[0].startswith("--from="):
            origin = self.build(words[0].removeprefix("--from=")).root.path
        sources = [origin] if pattern == "." else list(origin.glob(pattern.lstrip("/")))
        assert sources, f"nothing matches {pattern}"
        target = root / (target if target.startswith("/") else f"{root.folder}/{target}")
        target.mkdir(parents=True, exist_ok=True)
        for source in sources:
            if source.is_dir():
                ignore = shutil.ignore_patterns(".git")
                shutil.copytree(source, target, symlinks=True, ignore=ignore, dirs_exist_ok=True)
            else:
                shutil.copy(source, target)

    def _run(self, root, argument):
        options, script = re.fullmatch(r"(?:--mount=(\S+))?\s*(.*)", argument).groups()
        mount = dict(pair.split("=") for pair in options.split(",")) if options else {}
        mounts = {}
        if mount.get("type") == "bind":
            mounts[mount["target"]] = self.build(mount["from"]).root / mount["source"]
        elif mount:
            assert mount == {"type": "cache", "target": "/root/.cache/ccache"}
            share_compiler_cache(root)
        root.run("sh", "-c", script, mounts=mounts)
