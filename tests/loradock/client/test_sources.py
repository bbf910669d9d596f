import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from loradock.client.sources import open_source
from loradock.errors import InvalidArgument

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def adapter(folder=""):
    """Each file holds its own path, which shows where a chosen one came from."""
    return {folder + name: (folder + name).encode() for name in (CONFIG, WEIGHTS)}


def as_folder(path, files):
    path.mkdir()
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def as_zip(path, files):
    with zipfile.ZipFile(path := path.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def as_tar(path, files, **options):
    with tarfile.open(path := path.with_suffix(".tar.gz"), "w:gz", **options) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.fixture(params=[as_folder, as_zip, as_tar])
def save(request, tmp_path):
    return lambda files: request.param(tmp_path / "source", files)


def read(source, limit=None):
    with open_source(source, limit) as files:
        return {name: path.read_bytes() for name, path in files.items()}


def chosen(folder):
    return {name: (folder + name).encode() for name in (CONFIG, WEIGHTS)}


@pytest.mark.parametrize("top", ["", "my adapter/", "runs/é/"])
def test_a_trainers_folder_gives_its_final_adapter_and_tokenizer(save, top):
    others = ["optimizer.pt", "training_args.bin", "adapter_model.pt", PICKLE, "._" + CONFIG, "README.md"]
    files = adapter(top) | adapter(top + "checkpoint-5/") | {top + name: b"no" for name in others}
    files |= {top + "chat_template.jinja": b"template"} | adapter("__MACOSX/") | adapter(".ipynb_checkpoints/")
    assert read(save(files)) == chosen(top) | {"chat_template.jinja": b"template"}


def test_a_checkpoint_takes_the_image_settings_that_were_saved_with_the_tokenizer(tmp_path):
    saved = {name: name.encode() for name in ("tokenizer.json", "preprocessor_config.json", "processor_config.json")}
    run = as_folder(tmp_path / "run", saved | adapter("checkpoint-50/"))
    assert read(run / "checkpoint-50") == chosen("checkpoint-50/") | saved


def test_text_files_are_sent_and_other_weights_and_code_are_named(save):
    sent = ["tokenizer.json", "added_tokens.json", "generation_config.json", "config.json"]
    sent += ["additional_chat_templates/tool_use.jinja", "args.json", "non_lora_trainables.bin"]
    unused = ["additional_chat_templates/a b.jinja", "non_lora_trainables.bin", "tokenization_own.py"]
    harmless = ["vocab.json", "merges.txt", "optimizer.pt", "training_args.bin", "rng_state_0.pth", "train.py"]
    with open_source(save(adapter() | dict.fromkeys(sent + unused + harmless, b""))) as files:
        assert files.keys() == {CONFIG, WEIGHTS, *sent} and files.unused == unused
        assert all(path.is_file() for path in files.values())


@pytest.mark.parametrize(
    ("own", "merged"),
    [
        ("adapter_model.pt", "model-00001-of-00002.safetensors"),
        ("adapter_model.pt", "ft-model-00001-of-00002.safetensors"),
        ("adapter_0.pt", "hf_model_0001_0.pt"),
    ],
)
def test_a_whole_model_beside_the_adapter_is_named_unless_torchtune_merged_it(tmp_path, own, merged):
    folder = as_folder(tmp_path / "epoch_0", adapter() | {merged: b"", "extra.safetensors": b""})
    with open_source(folder) as files:
        assert {merged, "extra.safetensors"} <= set(files.unused)
    (folder / own).touch()
    with open_source(folder) as files:
        assert merged not in files.unused and "extra.safetensors" in files.unused


def test_an_mlx_folder_gives_its_final_weights_under_their_own_name(save):
    files = {CONFIG: b"{}", "adapters.safetensors": b"final"}
    with open_source(save(files | {"0000100_adapters.safetensors": b"earlier"})) as found:
        assert {name: path.read_bytes() for name, path in found.items()} == files
        assert found.unused == []


def test_a_chosen_adapter_takes_the_tokenizer_above_it_unless_it_has_one(save):
    above = {"tokenizer.json": b"above", "generation_config.json": b"", "additional_chat_templates/rag.jinja": b""}
    source = save(adapter("sql/") | adapter("chat/") | above | {"chat/tokenizer.model": b"own", "config.json": b""})
    assert read(source / "sql") == chosen("sql/") | above
    assert read(source / "chat") == chosen("chat/") | {"tokenizer.model": b"own"}


def test_a_named_adapter_is_found_below_the_tokenizer(save):
    assert read(save(adapter("sql/") | {"tokenizer.json": b"{}"})) == chosen("sql/") | {"tokenizer.json": b"{}"}


def test_several_candidates_are_listed_and_one_can_be_chosen(save):
    source = save(adapter("checkpoint-1000/") | adapter("checkpoint-500/"))
    with pytest.raises(InvalidArgument, match="2 adapters: 'checkpoint-500', 'checkpoint-1000'") as refusal:
        read(source)
    assert f"'{source}/checkpoint-1000'" in refusal.value.message
    assert read(source / "checkpoint-1000") == chosen("checkpoint-1000/")


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_either_file_stands_for_its_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(as_folder(tmp_path / "a", adapter() | adapter("checkpoint-1/")))
    assert read(name) == chosen("")


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"README.md": b""}, "holds no adapter"),
        ({CONFIG: b"{}"} | adapter("checkpoint-1/"), "but no weights"),
        ({WEIGHTS: b"x"}, "no adapter_config.json"),
        ({CONFIG: b"{}", WEIGHTS: LFS}, "git lfs pull"),
        ({CONFIG: b"{}", PICKLE: LFS}, "git lfs pull"),
        ({"m/config.json": b"{}", "m/model-00001-of-00002.safetensors": b"x"}, "full model"),
        ({CONFIG: b"{}", "adapters.npz": b"x"}, "MLX"),
        ({CONFIG: b"{}", "adapter_model.pt": b"x"}, "torchtune"),
    ],
)
def test_what_is_no_adapter_gets_its_cause(save, files, cause):
    with pytest.raises(InvalidArgument, match=cause):
        read(save(files))


def test_other_files_and_missing_paths_get_their_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_folder(tmp_path / "out", adapter() | {"adapter_model.pt": b"x"})
    as_folder(tmp_path / "merged", {"model.safetensors": b"x"})
    for source, cause in [
        ("out/adapter_model.pt", "not a source"),
        ("merged/model.safetensors", "full model"),
        ("out/typo", "does not exist"),
        (tmp_path / "absent", "does not exist"),
        ("", "not a path"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            read(source)


@pytest.mark.parametrize("pack", [as_zip, as_tar])
def test_an_archive_cannot_reach_outside_or_grow_past_the_limit(tmp_path, pack):
    for name in ("../escaped", f"{tmp_path}/escaped", "a\\..\\..\\escaped"):
        with pytest.raises(InvalidArgument, match="outside its own folder"):
            read(pack(tmp_path / "a", adapter() | {name: b"x"}))
    assert not (tmp_path / "escaped").exists()
    large = pack(tmp_path / "a", adapter() | {"optimizer.pt": bytes(2 << 20)})
    with pytest.raises(InvalidArgument, match="expands to over 1 MiB"):
        read(large, 1 << 20)
    assert read(large, 3 << 20) == chosen("")


def test_a_link_in_an_archive_is_not_followed(tmp_path):
    (tmp_path / "private").write_text("x")
    with pytest.raises(InvalidArgument, match="is a link"):
        read(as_tar(tmp_path / "a", adapter() | {WEIGHTS: str(tmp_path / "private")}))


def test_a_huge_tar_header_is_not_read(tmp_path):
    with pytest.raises(InvalidArgument, match="header is larger"):
        read(as_tar(tmp_path / "a", adapter(), pax_headers={"comment": "x" * (17 << 20)}, compresslevel=1))


@pytest.mark.parametrize("pack", [as_zip, as_tar])
def test_a_damaged_archive_is_refused(tmp_path, pack):
    path = pack(tmp_path / "a", adapter() | {WEIGHTS: os.urandom(100_000)})
    whole = path.read_bytes()
    for damaged in (whole[:50_000], whole[:50_000] + bytes([whole[50_000] ^ 1]) + whole[50_001:], b"", b"<html>"):
        path.write_bytes(damaged)
        with pytest.raises(InvalidArgument, match="Cannot unpack"):
            read(path)


def test_a_pickle_is_converted_exactly(tmp_path):
    import torch
    from safetensors.torch import load

    shared = torch.randn(4, 6)
    tensors = {"a": shared, "view": shared.T[1:], "b": torch.randn(3).bfloat16()}
    folder = as_folder(tmp_path / "a", adapter())
    torch.save(tensors, folder / PICKLE)
    files = read(folder / PICKLE)
    assert set(files) == {CONFIG, WEIGHTS}
    torch.testing.assert_close(load(files[WEIGHTS]), tensors, rtol=0, atol=0)


def test_a_pickle_runs_no_code_and_must_hold_tensors(tmp_path):
    import torch

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = as_folder(tmp_path / "a", {CONFIG: b"{}"})
    for content, cause in [
        ({"a": MakesAFolder()}, "other than tensors"),
        ({"step": 3}, "tensors by name"),
        ({"a": torch.zeros(1).expand(1 << 20, 1 << 20)}, "expands to over"),
    ]:
        torch.save(content, folder / PICKLE)
        with pytest.raises(InvalidArgument, match=cause):
            read(folder)
    assert not (tmp_path / "made").exists()


HUB_TEXT = ["generation_config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja"]
HUB_FILES = adapter() | adapter("checkpoint-5/") | {name: name.encode() for name in HUB_TEXT}
HUB_FILES |= {"optimizer.pt": b"large", PICKLE: b"old", "vocab.json": b"superseded", "extra.bin": b"unused"}
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """As much of the Hugging Face hub as serves the repository `owner/name`."""

    def do_GET(self):
        path, body = self.path.partition("?")[0], None
        if path in ("/api/models/owner/name", "/api/models/owner/name/revision/v2"):
            siblings = [{"rfilename": name} for name in HUB_FILES]
            body = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode()
        elif (name := path.removeprefix(f"/owner/name/resolve/{COMMIT}/")) in HUB_FILES:
            body = HUB_FILES[name]
            self.server.fetched.add(name)
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_hub_id_downloads_only_the_adapters_weights_and_text_files(tmp_path):
    script = """
import sys
from loradock.client.sources import open_source
from loradock.errors import InvalidArgument
for source in sys.argv[1:]:
    try:
        with open_source(source) as files:
            print(*(path.read_text() for path in files.values()), *files.unused)
    except InvalidArgument as error:
        print(error)
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.fetched = set()
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        # The hub client reads its variables once, at import, so it gets a process of its own.
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        sources = ["owner/name", "hf://owner/name@v2/checkpoint-5", "owner/absent"]
        done = subprocess.run(
            [sys.executable, "-c", script, *sources], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        hub.shutdown()
    top, checkpoint, absent = done.stdout.splitlines()
    assert set(top.split()) == {*adapter(), *HUB_TEXT, "extra.bin"}
    assert set(checkpoint.split()) == {*adapter("checkpoint-5/"), *HUB_TEXT}
    assert "not a file or folder here" in absent and "404" in absent
    assert hub.fetched == {*adapter(), *adapter("checkpoint-5/"), *HUB_TEXT}
