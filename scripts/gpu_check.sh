#!/usr/bin/env bash
# Runs the gpu tests and the benchmarks straight from a checkout, with .venv if there is one, or else with the
# machine's python3 and torch.
#
#   scripts/gpu_check.sh                  the tests, then every GPU benchmark
#   scripts/gpu_check.sh tests engine     only these: `tests`, or the name of a benchmark
#   scripts/gpu_check.sh wheels           for an offline machine: first fetch into .wheels/ what PyTorch images lack
#
# Logs and charts go to $OUT, by default build/benchmarks.
set -euo pipefail
cd "$(dirname "$0")/.."
python=python3
[[ ! -x .venv/bin/python ]] || python=.venv/bin/python

if [[ ${1:-} == wheels ]]; then
  # All pure Python. The grpcio packages must be no newer than the machine's grpcio, so they are the oldest we take.
  "$python" -m pip download --quiet --dest .wheels --no-deps --only-binary :all: \
    grpcio-{health-checking,reflection,status}==1.84.0 googleapis-common-protos \
    boto3 botocore s3transfer jmespath redis pytest-asyncio
  exit
fi

export OUT=${OUT:-build/benchmarks}
mkdir -p "$OUT"
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
if [[ -d .wheels ]]; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" .wheels/*.whl
fi
export PYTHONPATH=$PWD:$PWD/kernels:$site

[[ $# -gt 0 ]] || set -- tests engine kernels serving host
status=0
for part in "$@"; do
  if [[ $part != tests ]]; then
    "$python" -m benchmarks "$part" 2>&1 | tee "$OUT/$part.log" || status=1
  elif "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    # Compiling takes most of the time, so the tests share the card between several processes.
    TRITON_INTERPRET=0 "$python" -m pytest -m gpu -n "${WORKERS:-8}" -q --tb=short \
      tests/loradock_kernels tests/gpu_executor/{engine,models,runtime} 2>&1 | tee "$OUT/tests.log" || status=1
  else
    echo "torch sees no GPU, so the gpu tests cannot run." >&2
    status=1
  fi
done
exit $status
