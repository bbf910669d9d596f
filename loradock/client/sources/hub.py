"""Downloads an adapter's files, and no others, from the Hugging Face hub."""

import re
from pathlib import Path, PurePosixPath

from loradock.client.sources.layout import AdapterFiles, choose, refuse
from loradock.errors import LoradockError
from loradock.hub_errors import denied_access
from loradock.names import quote

SCHEME = "hf://"
_ID = re.compile(
    rf"(?:{SCHEME})?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.-]+))?(?:/(?P<folder>.*))?", re.ASCII
)
_TIMEOUT = 30


def is_id(source: str) -> bool:
    """Recognises `OWNER/NAME`, with an optional `@REVISION` and `/SUBFOLDER`."""
    return _ID.fullmatch(source) is not None


def download(source: str) -> AdapterFiles:
    from huggingface_hub import hf_hub_download, model_info

    match = _ID.fullmatch(source)
    assert match
    repo = match["repo"]
    folder = PurePosixPath(match["folder"] or "")
    try:
        info = model_info(repo, revision=match["revision"], timeout=_TIMEOUT)
        chosen = choose([PurePosixPath(file.rfilename) for file in info.siblings or ()], folder, source)
        # All from one commit, so that a push in between cannot pair a config with other weights.
        files = {name: Path(hf_hub_download(repo, str(path), revision=info.sha)) for name, path in chosen.paths.items()}
        commit = PurePosixPath(f"{repo}@{info.sha}")
        return AdapterFiles(files, chosen.unused, f"{SCHEME}{commit / chosen.folder}")
    except LoradockError:
        raise
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and OSError
        cause = denied_access(error) or " ".join(str(error).split())[:300]
        raise refuse(
            f"{quote(source, 300)} is not a file or folder here, and fetching it from the Hugging Face hub failed: "
            f"{cause}"
        ) from error
