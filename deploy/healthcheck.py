#!/usr/bin/env python3
"""The images' health check: exits 0 if the gRPC server at HOST:PORT is serving, or if http://... answers 200."""

import sys
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

TIMEOUT = 4


def problem(target: str) -> str | None:
    try:
        if target.startswith("http://"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(target, timeout=TIMEOUT).close()
            return None
        with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT)
    except (OSError, grpc.RpcError) as error:
        return str(error)
    return None if reply.status == reply.SERVING else "starting or draining"


if __name__ == "__main__":
    sys.exit(problem(sys.argv[1]))
