#!/usr/bin/env bash
# Fails if loradock/v1 is not what protos/ generates.
set -euo pipefail
cd "$(dirname "$0")/.."
fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
scripts/generate_stubs.sh "$fresh"
if ! diff --recursive --brief --exclude=__init__.py --exclude=__pycache__ "$fresh/loradock/v1" loradock/v1; then
  echo "The stubs in loradock/v1 are out of date. Run: make stubs" >&2
  exit 1
fi
