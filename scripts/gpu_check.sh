#!/usr/bin/env bash
# Runs the gpu tests and the benchmarks straight from a checkout, with .venv if there is one, or else with the
# machine's python3 and torch. Each part is stopped after $PART_SECONDS, by default 560.
#
#   scripts/gpu_check.sh smoke            first: the self-check of every family, the 4-bit product 1,000 times, and the
#                                         headline rows, which are timed even if a check has failed
#   scripts/gpu_check.sh tune             second: `loradock tune` for the 8B shape, whose settings the later parts use
#   scripts/gpu_check.sh PART...          kernel-tests, engine-tests, model-tests, check-tests (`tests` is all four),
#                                         or the name of a benchmark
#   scripts/gpu_check.sh                  all of these
#   scripts/gpu_check.sh wheels [3.12]    for an offline machine with that Python: first fetch into .wheels/ what
#                                         PyTorch images lack
#
# Each part leaves one archive in $OUT, by default build/. It holds the part's logs and reports, the machine's versions,
# the tuning files and the compiled kernels. Unpacking it in a checkout restores build/gpu/, with Triton's cache.
set -euo pipefail
cd "$(dirname "$0")/.."
python=python3
[[ ! -x .venv/bin/python ]] || python=.venv/bin/python

if [[ ${1:-} == wheels ]]; then
  # The grpcio packages must be no newer than the machine's grpcio, so they are the oldest we take.
  "$python" -m pip download --quiet --dest .wheels --no-deps --only-binary :all: --python-version "${2:-3.12}" \
    grpcio-{health-checking,reflection}==1.84.0 googleapis-common-protos \
    boto3 botocore s3transfer jmespath redis pytest-asyncio cachetools llguidance \
    jsonschema jsonschema-specifications referencing rpds-py
  exit
fi

archives=${OUT:-build}
work=build/gpu
mkdir -p "$archives" "$work/triton" "$work/cache"
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
if [[ -d .wheels ]]; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" .wheels/*.whl
fi
export PYTHONPATH=$PWD:$PWD/kernels:$site
export PYTHONUNBUFFERED=1 # results appear as they come, and a run that is cut short keeps them
export TRITON_CACHE_DIR=$PWD/$work/triton XDG_CACHE_HOME=$PWD/$work/cache # the second holds the tuning files

# Without this, the tests would skip and the benchmarks rehearse on the CPU, and the run would seem to pass.
"$python" - <<'PYTHON'
import sys

from gpu_executor.core.runner.hardware import find_hardware
from loradock.errors import LoradockError

try:
    find_hardware("cuda")
except LoradockError as error:
    sys.exit(f"This script needs a GPU. {error}")
PYTHON

run_part() {
  # Compiling takes most of the time, so the tests share the card between several processes.
  local tests=(-m pytest -m gpu -n "${WORKERS:-8}" -v --tb=short) arguments
  case $1 in
    smoke) arguments=(-m benchmarks families races smoke) ;;
    kernel-tests) arguments=("${tests[@]}" tests/loradock_kernels) ;;
    engine-tests) arguments=("${tests[@]}" tests/gpu_executor/core/{scheduler,runner,parallel}) ;;
    model-tests) arguments=("${tests[@]}" tests/gpu_executor/core/model) ;;
    check-tests) arguments=("${tests[@]}" tests/gpu_executor/core/self_check) ;;
    *) arguments=(-m benchmarks "$1") ;;
  esac
  OUT=$work/$1 TRITON_INTERPRET=0 timeout --verbose --kill-after 5 "${PART_SECONDS:-560}" \
    "$python" "${arguments[@]}" </dev/null 2>&1 | tee "$work/$1/output.log"
}

archive() {
  { git rev-parse HEAD && git diff HEAD; } >"$work/$1/source.txt" 2>&1 || true
  { nvidia-smi --query; "$python" -m pip list; } >"$work/$1/machine.txt" 2>&1 || true
  # Triton's intermediate forms are most of its cache, and it does without them.
  tar --create --use-compress-program 'xz -T0 -3' --file "$archives/$1.tar.xz" \
    --exclude '*.source' --exclude '*.ttir' --exclude '*.ttgir' --exclude '*.llir' --exclude '*.nb[ic]' \
    "$work/$1" "$work/cache" "$work/triton"
}

[[ $# -gt 0 ]] || set -- smoke tune tests engine experts kernels serving host constraints ranks activated states
status=0
for name in "$@"; do
  [[ $name != tests ]] && parts=("$name") || parts=({kernel,engine,model,check}-tests)
  for part in "${parts[@]}"; do
    mkdir -p "$work/$part"
    run_part "$part" || status=1
    archive "$part" || status=1
    echo "== $part ended at ${SECONDS}s, and left $archives/$part.tar.xz"
  done
done
exit $status
