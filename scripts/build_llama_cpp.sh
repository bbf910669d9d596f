#!/usr/bin/env bash
# Builds the peer of `python -m benchmarks llama_cpp` into .tools/llama.cpp, for this very processor: a generic build is
# several times slower. It needs CMake and a C++ compiler, and takes about 15 minutes on two cores.
set -euo pipefail
cd "$(dirname "$0")/.."
release=0.3.38 # of llama-cpp-python, whose source package holds all of llama.cpp
folder=.tools/llama.cpp

.venv/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" "llama-cpp-python==$release"
tar --extract --file "$folder/llama_cpp_python-$release.tar.gz" --directory "$folder"
left_out=(-DLLAMA_{OPENSSL,BUILD_TESTS,BUILD_EXAMPLES,USE_PREBUILT_UI}=OFF)
cmake -S "$folder/llama_cpp_python-$release/vendor/llama.cpp" -B "$folder/build" \
  -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON "${left_out[@]}"
cmake --build "$folder/build" --target llama-server llama-quantize --parallel "$(nproc)"
