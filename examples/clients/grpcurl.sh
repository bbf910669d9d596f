#!/usr/bin/env bash
# Calls the API through server reflection, with no generated code.
#
#   examples/clients/grpcurl.sh [ADAPTER]
set -euo pipefail
address=${LORADOCK_ADDRESS:-127.0.0.1:50051}
adapter=${1:-example}
options=(-plaintext -expand-headers)
if [[ -n ${LORADOCK_API_KEY:-} ]]; then
  options+=(-H 'authorization: Bearer ${LORADOCK_API_KEY}') # grpcurl expands it, which keeps it out of `ps`
fi

grpcurl "${options[@]}" "$address" grpc.health.v1.Health/Check

grpcurl "${options[@]}" "${LORADOCK_STORE_ADDRESS:-$address}" loradock.v1.AdapterStoreService/ListAdapters

# The loradock-adapter header is for a proxy in front of several executors.
grpcurl "${options[@]}" -H "loradock-adapter: ${adapter%%@*}" -d @ "$address" \
  loradock.v1.ExecutorService/GenerateStream <<JSON
{
  "request": {
    "adapter": "$adapter",
    "chat": {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
    "temperature": 0,
    "max_tokens": 8
  }
}
JSON
