#!/bin/sh
# Installs the 4-bit formats' own libraries into .tools/quantizers, for the slow tests that hold the loader to them.
# Their dependencies are listed here, since their own pins would bring another torch.
set -eu
cd "$(dirname "$0")/.."
folder=.tools/quantizers
rm -rf "$folder"
.venv/bin/uv pip install --python .venv --target "$folder" --no-deps \
    bitsandbytes==0.51.0 compressed-tensors==0.21.0 gptqmodel==7.7.0 autoawq==0.2.9 nvidia-modelopt==0.49.0 \
    certifi charset-normalizer defuser device-smi logbar loguru ninja omegaconf pulp pypcre requests scipy \
    threadpoolctl tokenicer torchao antlr4-python3-runtime==4.9.3
touch "$folder/installed"
