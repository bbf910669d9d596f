"""Says which extra a command lacks, before an import fails somewhere deep."""

from importlib.util import find_spec

from loradock.errors import FailedPrecondition

_MODULES = {
    "store": ("numpy", "ml_dtypes", "safetensors", "regex", "boto3", "prometheus_client", "grpc_reflection"),
    "executor": ("torch", "transformers", "triton", "ml_dtypes", "redis", "prometheus_client", "grpc_reflection"),
    "gateway": ("fastapi", "uvicorn"),
}


def require(*extras: str) -> None:
    if missing := [module for extra in extras for module in _MODULES[extra] if not find_spec(module)]:
        install = extras[0] if len(extras) == 1 else "all"
        raise FailedPrecondition(
            f"This command needs the {' and '.join(extras)} extra{'s' * (len(extras) > 1)} ({missing[0]} is not "
            f"installed). Run `pip install 'loradock[{install}]'`.",
            "MISSING_EXTRA",
        )
