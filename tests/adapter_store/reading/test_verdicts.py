"""What the uploader hears: reports, warnings, limits, and files that are no adapter."""

import pytest
import torch

from adapter_store.reading.base_model import BaseModel
from adapter_store.settings import Limits
from adapter_store.validation import PackOptions, accept, validate
from loradock.errors import InvalidArgument
from loradock.rpc import to_status
from testkit.odd_adapters import PREFIX

Q = f"{PREFIX}model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def test_report_describes_the_adapter(odd):
    adapter = odd("patterns")
    verdict = adapter.pack()
    assert (verdict.ranks, verdict.module_count, verdict.dtype) == ((1, 3, 4, 20), 14, "bfloat16")
    assert verdict.modules == ("down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj")
    assert verdict.size_bytes == len(adapter.packed)
    assert [note.split(":")[0] for note in verdict.notes] == [
        "Rounded from float32 to bfloat16",
        "Rank padded with zeros to a multiple of 16",
    ]
    assert verdict.fp8_error is None
    assert validate(adapter.save(), str(adapter.base)) == verdict


def test_files_that_are_no_adapter_are_refused_as_what_they_are(plain, odd):
    weights = "adapter_model.safetensors"
    for content, reason in (
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "LFS_POINTER"),
        (b"PK\x03\x04" + b"\x08" * 100, "PICKLE"),
        (b"", "BAD_FILE"),
        ((plain.base / "model.safetensors").read_bytes(), "FULL_MODEL"),
    ):
        plain.extra_files = {weights: content}
        assert plain.refusal(reason).startswith(weights)
    plain.extra_files, plain.tensors = {}, {}
    plain.refusal("NO_TENSORS")
    copy_only = odd("llama-head")
    copy_only.tensors = {key: tensor for key, tensor in copy_only.tensors.items() if "base_layer" in key}
    copy_only.refusal("NO_TENSORS")


def test_only_the_known_files_are_read(plain):
    plain.extra_files = {"adapter_model.bin": b"", "adapter_model.pt": b""}
    plain.refusal("PICKLE", "UNKNOWN_FILE")
    with pytest.raises(InvalidArgument, match=r"adapter_model\.safetensors: it is missing"):
        validate({"adapter_config.json": plain.save()["adapter_config.json"]}, str(plain.base))


def test_all_problems_come_at_once_and_fit_in_a_status(plain):
    plain.config |= {"use_dora": True, "new_maths": 1, "init_lora_weights": "pissa"}
    plain.tensors[A] = torch.ones(16, 3)
    plain.tensors[A.replace("q_proj", "k_proj")][0, 0] = torch.nan
    plain.tensors |= {f"\x1b[31m{'é' * 300}.{n}.weight": torch.ones(1) for n in range(2000)}
    message = plain.refusal("DORA", "UNKNOWN_KEY", "CHANGED_BASE", "SHAPE", "NOT_FINITE", "UNKNOWN_MODULE")
    assert all(word in message for word in ("use_dora", "new_maths", "pissa", "q_proj", "NaN"))
    assert len(message) < 2000 and "\x1b" not in message
    status = to_status(InvalidArgument(message, "DORA", plain.problems))
    assert len(status.trailing_metadata[0][1]) < 4000


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"max_upload_rank": 15}, "RANK_LIMIT"),
        ({"max_tensors": 27}, "TENSOR_LIMIT"),
        ({"max_header_size": 1000}, "HEADER_LIMIT"),
        ({"max_upload_size": 10_000}, "SIZE_LIMIT"),
    ],
)
def test_limits_name_their_flag(limit, reason, plain):
    with pytest.raises(InvalidArgument, match=next(iter(limit)).replace("_", "-")) as caught:
        accept(plain.save(), BaseModel.open(str(plain.base)), PackOptions(), Limits(**limit))
    assert caught.value.reason == reason


def test_rank_limit_is_256_by_default(plain):
    for rank in (256, 257):
        plain.tensors, plain.config["r"] = {A: torch.ones(rank, 64), B: torch.ones(64, rank)}, rank
        assert plain.pack().ranks == (256,) if rank == 256 else "limit of 256" in plain.refusal("RANK_LIMIT")


def test_padding_cannot_swell_an_upload_past_the_size_limit(odd):
    adapter = odd("one-expert-per-expert")
    files = adapter.save()
    limits = Limits(max_upload_size=sum(path.stat().st_size for path in files.values()))
    with pytest.raises(InvalidArgument, match="The packed adapter"):
        accept(files, BaseModel.open(str(adapter.base)), PackOptions(), limits)


def test_warnings(plain):
    def warnings():
        return " ".join(plain.pack().warnings)

    assert warnings() == ""
    for hint, differs in (("C:\\models\\Tiny-Llama", False), ("unsloth/tiny-llama-bnb-4bit", True), (None, False)):
        plain.config["base_model_name_or_path"] = hint
        assert ("was trained on" in warnings()) == differs
    plain.config["modules_to_save"] = ["classifier"]
    assert warnings() == ""
    plain.tensors = {key: tensor * ("lora_B" not in key) for key, tensor in plain.tensors.items()}
    assert "untrained" in warnings()
