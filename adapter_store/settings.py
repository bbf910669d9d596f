"""Defines the settings that the adapter store is started with."""

from dataclasses import dataclass
from pathlib import Path

from loradock.settings import GIB, MIB, MIN_FREE_DISK, Bytes, setting


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Says what one upload may cost. `validate` applies the same defaults as a server."""

    max_upload_size: Bytes = setting("The largest upload, both as files and once packed.", 8 * GIB, minimum=1)
    max_header_size: Bytes = setting("The largest header of an adapter_model.safetensors.", 16 * MIB, minimum=1)
    max_tensors: int = setting("Tensors in one upload.", 100_000, minimum=1)
    max_upload_rank: int = setting("The highest rank that an upload may have.", 256, minimum=1, maximum=4096)
    regex_timeout: float = setting("Seconds for one upload's rank_pattern and alpha_pattern.", 2.0, minimum=0.01)


@dataclass(frozen=True, kw_only=True)
class StoreSettings(Limits):
    model: tuple[str, ...] = setting("A base model: a folder, a Hugging Face id or ID@REVISION. Repeat it for several.")
    model_id: tuple[str, ...] = setting("The id of each --model, in order. Default: its hub id or folder name.", ())
    data_dir: Path = setting(
        "The folder for adapters, unless --s3-url is given. Uploads are always staged here.", Path("loradock-data")
    )
    s3_url: str | None = setting("Keep adapters under s3://BUCKET/PREFIX.", None)
    s3_endpoint: str | None = setting("The URL of an S3 server other than AWS.", None)
    s3_create_bucket: bool = setting("Create the bucket if it is missing.", False)
    s3_timeout: float = setting("Seconds that S3 may stay silent before a call fails.", 10.0, minimum=0.1)
    import_prefix: tuple[str, ...] = setting(
        "An s3://BUCKET/PREFIX that uploads may be imported from; {tenant} stands for the caller's. Repeatable.", ()
    )
    max_uploads: int = setting("Uploads in progress at once.", 8, minimum=1, maximum=256)
    max_versions: int = setting("Versions of one name.", 1000, minimum=1, maximum=100_000)
    max_tenant_bytes: Bytes | None = setting("Stored bytes for each tenant. Default: no limit.", None, minimum=1)
    staging_size: Bytes = setting("The most disk for uploads in progress and staged adapters.", 32 * GIB, minimum=1)
    min_free_disk: Bytes = setting("What staging leaves free on the disk of --data-dir.", MIN_FREE_DISK, minimum=0)
    max_client_pulls: int = setting("Pulls in progress at once, other than executors'.", 256, minimum=1)
    transfer_timeout: float = setting("Seconds that an upload or a pull may take for each MiB.", 60.0, minimum=0.1)
    usage_days: int = setting("Days for which usage records are kept before gc removes them.", 400, minimum=1)
    commit_deadline: float = setting(
        "Seconds that an upload has to commit its files before gc may remove them.", 900.0, minimum=0
    )
