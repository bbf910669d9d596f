"""Runs `loradock tune` for the model of the GPU benchmarks. The later ones on this machine then use its settings."""

import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import choose_setup
from loradock_cli.main import run
from testkit.shapes import write_config

FLAGS = ("device", "dtype", "max_batch", "max_slots", "max_step_tokens", "pool_size", "kv_cache_size")

if __name__ == "__main__":
    setup = choose_setup()
    flags = [f"--{name.replace('_', '-')}={setup.settings[name]}" for name in FLAGS]
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(run(["tune", f"--model={write_config(Path(folder), setup.config)}", "--random-weights", *flags]))
