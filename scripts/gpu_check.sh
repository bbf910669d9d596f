#!/usr/bin/env bash
# Runs the gpu tests and the benchmarks straight from a checkout, with .venv if there is one, or else with the
# machine's python3 and torch.
#
#   scripts/gpu_check.sh smoke            the self-check and the headline rows; meant to take 5 minutes
#   scripts/gpu_check.sh                  the tests, then every GPU benchmark
#   scripts/gpu_check.sh PART...          each meant to take under 10 minutes: kernel-tests, engine-tests, model-tests,
#                                         check-tests (`tests` is all four), or the name of a benchmark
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
    grpcio-{health-checking,reflection}==1.84.0 googleapis-common-protos \
    boto3 botocore s3transfer jmespath redis pytest-asyncio cachetools
  # Built for Python's stable interface, so it fits the other machine's Python too.
  "$python" -m pip download --quiet --dest .wheels --no-deps --only-binary :all: llguidance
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

export PYTHONUNBUFFERED=1 # results appear as they come, and a run that is cut short keeps them

# Without this, the tests would skip and the benchmarks rehearse on the CPU, and the run would seem to pass.
"$python" - <<'PYTHON'
import sys

from gpu_executor.runtime.hardware import find_hardware
from loradock.errors import LoradockError

try:
    find_hardware("cuda")
except LoradockError as error:
    sys.exit(f"This script needs a GPU. {error}")
PYTHON

run_tests() {
  local part=$1
  shift
  # Compiling takes most of the time, so the tests share the card between several processes.
  TRITON_INTERPRET=0 "$python" -m pytest -m gpu -n "${WORKERS:-8}" -v --tb=short "$@" 2>&1 | tee "$OUT/$part.log"
}

status=0
run_part() {
  case $1 in
    tests) for group in kernel engine model check; do run_part "$group-tests"; done ;;
    kernel-tests) run_tests "$1" tests/loradock_kernels || status=1 ;;
    engine-tests) run_tests "$1" tests/gpu_executor/{engine,runtime,ranks} || status=1 ;;
    model-tests) run_tests "$1" tests/gpu_executor/models || status=1 ;;
    check-tests) run_tests "$1" tests/gpu_executor/self_check || status=1 ;;
    *) "$python" -m benchmarks "$1" 2>&1 | tee "$OUT/$1.log" || status=1 ;;
  esac
}

[[ $# -gt 0 ]] || set -- tests engine experts kernels serving host constraints ranks activated
for part in "$@"; do
  run_part "$part"
  echo "== $part ended at ${SECONDS}s"
done
exit $status
