#!/usr/bin/env bash
# Writes the Python stubs for protos/ into loradock/v1, or under the folder given.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-.}
PATH=$PWD/.venv/bin:$PATH python -m grpc_tools.protoc -I protos \
  --python_out="$out" --grpc_python_out="$out" --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" \
  protos/loradock/v1/*.proto
