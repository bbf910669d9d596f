"""Turns the log of a failed pip into a cause and a way out."""

import os
import platform
import re
import subprocess
import sys
import sysconfig

import environment

SAFE_PYTHON = "3.12"  # the images' Python, for which every dependency has wheels
SHOWN_LINES = 30

# pip says "No matching distribution" also when it could not ask, so these are looked for first.
_NO_INDEX = re.compile(r"Retrying \(Retry\(total=0|Could not fetch URL")
_NOT_FOUND = re.compile(r"No matching distribution found for (\S+)|Package '(\S+)' requires a different Python")
_IN_CONFLICT = re.compile(r"^ +(?:The user requested|.+ depends on)(?: \(constraint\))? ([\w.-]+)(?:==([\w.]+))?", re.M)


def explain(goal: str) -> str:
    log = environment.LOG.read_text(errors="replace")
    again = f"run 'make {goal}' again"
    if "No space left on device" in log:
        sentence = f"The disk is full: make room for 9 GB here and 3 GB in pip's cache, and {again}."
    elif _NO_INDEX.search(log):
        sentence = f"pip cannot reach its package index: check the network, proxy and certificates, and {again}."
    elif package := _package_without_wheel(log):
        return _no_wheel(package, goal)
    else:
        sentence = f"The install failed: remove the cause above, and {again}."
    return "\n".join([f"The end of {environment.LOG}:", *log.splitlines()[-SHOWN_LINES:], "", sentence])


def _no_wheel(package: str, goal: str) -> str:
    python = platform.python_version()
    if sys.platform == "linux" and sysconfig.get_python_version() != SAFE_PYTHON:
        way_out = f"use another, as in 'make {goal} PYTHON=python{SAFE_PYTHON}'"
    else:
        way_out = "loradock needs Linux on x86_64 or aarch64, with glibc 2.28 or newer"
    return f"{package} has no wheel for Python {python} on this system: {way_out} (pip's log is {environment.LOG})."


def _package_without_wheel(log: str) -> str | None:
    if found := _NOT_FOUND.search(log):
        return (found[1] or found[2]).rstrip(";")
    # If a package without a wheel is constrained or asked for twice, pip reports a conflict, like a real one.
    for name, pin in dict.fromkeys(_IN_CONFLICT.findall(log)):
        versions = _versions_with_wheels(name)
        if not versions:
            return name
        if pin and _without_zeros(pin) not in versions:
            return f"{name}=={pin}"
    return None


def _versions_with_wheels(name: str) -> set[str]:
    """Asked for a version that cannot exist, pip lists those it could take. `pip index` would count sources too."""
    command = [*environment.PIP, "install", "--dry-run", "--only-binary=:all:", f"{name}<0"]
    variables = os.environ | {"PIP_CONSTRAINT": os.devnull}  # with a constraint, it would report a conflict again
    answer = subprocess.run(command, env=variables, capture_output=True, text=True).stderr
    listed = re.search(r"\(from versions: (\d.*)\)", answer)
    if not listed:
        return set()
    return {_without_zeros(version.partition("+")[0]) for version in listed[1].split(", ")}


def _without_zeros(version: str) -> str:
    """2.13 and 2.13.0 are one version."""
    return re.sub(r"(\.0)+$", "", version)
