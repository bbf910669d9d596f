"""Gives the store's verdict on an adapter's files, and their packed form. It works without a server."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adapter_store.hashing import BackgroundHash
from adapter_store.heads.reader import HeadReader, is_head_key
from adapter_store.narrowing import ERROR_LIMITS
from adapter_store.packing import Packer
from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.changes import Change, Lora, PackOptions
from adapter_store.reading.config import EXPERT_LAYOUTS, MAX_CONFIG_SIZE, read_config
from adapter_store.reading.findings import Findings, Refusal, refused
from adapter_store.reading.other_files import unapplied_files
from adapter_store.reading.tensors import TensorFile
from adapter_store.reading.trained_model import base_warnings, read_trained_model
from adapter_store.reading.weights import read_weights
from adapter_store.settings import Limits
from adapter_store.text.checks import check_size
from adapter_store.text.images import own_image_settings
from adapter_store.text.reader import ProfileReader
from adapter_store.text.summary import text_changes
from loradock.adapter_files import (
    CONFIG_FILE,
    MAX_TEMPLATES,
    MLX_WEIGHTS_FILE,
    PICKLE_FILE,
    TEMPLATE_FOLDER,
    WEIGHTS_FILE,
    is_upload_file,
    template_name,
)
from loradock.errors import InvalidArgument
from loradock.formats.profile import profile_digest
from loradock.formats.task_head import Task
from loradock.model.parts import TOWER
from loradock.names import quote
from loradock.settings import format_bytes

__all__ = ["PackOptions", "Verdict", "accept", "check_request", "pack", "validate"]

_DTYPE_NAMES = {"F8_E4M3": "float8_e4m3", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class Verdict:
    """Describes an accepted adapter. The fields are those of AdapterVersion and UploadReport in the API."""

    digest: str
    size_bytes: int
    dtype: str
    ranks: tuple[int, ...]
    modules: tuple[str, ...]
    module_count: int
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    fp8_error: float | None
    fp8_error_module: str
    profile_digest: str = ""
    text_changes: tuple[str, ...] = ()
    base_fingerprint: str = ""
    ignored: tuple[str, ...] = ()  # those of `PackOptions.ignore` without which it would have been refused
    task: Task = "generate"


def validate(
    files: Mapping[str, Path], model: str, options: PackOptions | None = None, unused_files: Sequence[str] = ()
) -> Verdict:
    """Returns what a store with the default limits would say of `files`, by name. A refusal is InvalidArgument."""
    accepted = accept(files, BaseModel.open(model), options or PackOptions(), Limits(), unused_files)
    return accepted.pack(lambda block: None)


def pack(files: Mapping[str, Path], model: str, destination: Path, options: PackOptions | None = None) -> Verdict:
    """Returns the verdict as `validate` does, and writes the packed file."""
    accepted = accept(files, BaseModel.open(model), options or PackOptions(), Limits())
    with destination.open("wb") as file:
        return accepted.pack(file.write)


def check_request(sizes: Mapping[str, int], options: PackOptions, limits: Limits) -> None:
    """Refuses what can be refused before any file is read or received."""
    if options.expert_layout not in ("", *EXPERT_LAYOUTS):
        raise InvalidArgument(
            f"{quote(options.expert_layout)} is not an expert layout. Use {' or '.join(EXPERT_LAYOUTS)}.", "BAD_OPTION"
        )
    if options.pooling not in ("", "last", "mean"):
        raise InvalidArgument(f"{quote(options.pooling)} is no way to pool. Use last or mean.", "BAD_OPTION")
    findings = Findings()
    for name in sorted(sizes):
        if name == PICKLE_FILE:
            findings.refuse(name, "PICKLE", "the store never unpickles. `loradock upload` converts this file for you.")
        elif not is_upload_file(name):
            findings.refuse(
                name,
                "UNKNOWN_FILE",
                f"an upload holds only {CONFIG_FILE}, {WEIGHTS_FILE}, and the tokenizer, template and config files "
                "that transformers and sentence-transformers save. Leave it out.",
            )
    if len(list(filter(template_name, sizes))) > MAX_TEMPLATES:
        findings.refuse(TEMPLATE_FOLDER, "TEXT_LIMIT", f"it holds over {MAX_TEMPLATES} templates. Remove some.")
    if {WEIGHTS_FILE, MLX_WEIGHTS_FILE} <= sizes.keys():
        findings.refuse(MLX_WEIGHTS_FILE, "DUPLICATE", f"the upload has {WEIGHTS_FILE} too. Send one of them.")
    for name in (CONFIG_FILE, _weights_file(sizes)):
        if name not in sizes:
            findings.refuse(name, "MISSING_FILE", "it is missing. Upload the folder that PEFT's save_pretrained wrote.")
    _check_size("The upload", sum(sizes.values()), limits, findings)
    findings.raise_problems()


def _weights_file(names: Collection[str]) -> str:
    return MLX_WEIGHTS_FILE if MLX_WEIGHTS_FILE in names else WEIGHTS_FILE


def _open_weights(files: Mapping[str, Path], limits: Limits) -> TensorFile:
    name = _weights_file(files)
    try:
        return TensorFile(files[name], limits.max_header_size, limits.max_tensors)
    except Refusal as refusal:
        raise Refusal(name, refusal.problem.reason, refusal.problem.message) from None


def _check_size(what: str, size: int, limits: Limits, findings: Findings) -> None:
    if size > limits.max_upload_size:
        findings.refuse(
            what,
            "SIZE_LIMIT",
            f"its {format_bytes(size)} are over the limit of {format_bytes(limits.max_upload_size)} "
            "(the store's --max-upload-size).",
        )


def accept(
    files: Mapping[str, Path], base: BaseModel, options: PackOptions, limits: Limits, unused_files: Sequence[str] = ()
) -> "AcceptedAdapter":
    """Holds the files to every rule, and raises InvalidArgument with all the problems that they have."""
    check_request({name: path.stat().st_size for name, path in files.items()}, options, limits)
    findings = Findings(options.ignore)
    config = None
    file = None
    with findings, files[CONFIG_FILE].open("rb") as text:
        config = read_config(text.read(MAX_CONFIG_SIZE + 1), findings, limits.regex_timeout, MLX_WEIGHTS_FILE in files)
    with findings:
        file = _open_weights(files, limits)
    if config is None or file is None:
        _check_unused_files(unused_files, files, options, findings)
        raise refused(findings.problems)

    trained_on = read_trained_model(files, base, findings)
    try:
        head = HeadReader(files, file, config, trained_on.config, base, options, limits, findings).read()
    except Refusal as refusal:  # nothing else about such an adapter is worth mending first
        raise refused([refusal.problem]) from None
    tensors = {key: tensor for key, tensor in file.tensors.items() if not is_head_key(key)}
    weights = read_weights(file, tensors, config, base, options, limits.max_upload_rank, findings, head is None)
    reader = ProfileReader(files, base, weights.vocabulary, findings)
    trained_ids = [id for ids in config.token_indices.values() for id in ids]
    profile = reader.keep_base_text() if options.base_text else reader.read(trained_ids, trained_on.swift)
    if head and head.skips_padding:
        head.head = replace(head.head, pad_token_id=reader.pad_token_id(trained_on.config))
    profile = replace(profile, invocation_tokens=config.invocation_tokens, task_head=head.head if head else None)
    if weights.changes_tower:
        profile = replace(profile, tower_fingerprint=base.tower_fingerprint)
    if not (options.base_text or options.text_only):
        with findings:
            profile = replace(profile, image_settings=own_image_settings(files, base))
    if head:
        with findings:
            check_size(profile)
    _check_unused_files(unused_files, files, options, findings)
    findings.raise_problems()

    encoded_profile = profile.encode() if profile else b""
    packer = Packer(file, weights.changes, weights.model, encoded_profile, head)
    _check_size("The packed adapter", packer.size, limits, findings)
    findings.raise_problems()
    findings.warnings += base_warnings(config, trained_on, base)
    findings.warnings += base.fingerprint_warnings
    return AcceptedAdapter(
        changes=weights.changes,
        packer=packer,
        findings=findings,
        profile_digest=profile_digest(encoded_profile) if profile else "",
        text_changes=text_changes(profile, base.model.vocab_size),
        base_fingerprint=base.fingerprint,
        task=head.head.task if head else "generate",
    )


def _short_name(module: str) -> str:
    return "vision_tower" if module.startswith(TOWER) else module.split(".", 2)[-1]


def _check_unused_files(
    unused_files: Sequence[str], files: Mapping[str, Path], options: PackOptions, findings: Findings
) -> None:
    for item in unapplied_files(unused_files, files, options.base_text):
        findings.not_applied(item)


@dataclass(frozen=True)
class AcceptedAdapter:
    """Holds an adapter that has passed every rule and is ready to be packed, so that room can be reserved first."""

    changes: Sequence[Change]
    packer: Packer
    findings: Findings
    profile_digest: str
    text_changes: tuple[str, ...]
    base_fingerprint: str
    task: Task

    @property
    def size(self) -> int:
        """Returns the size that the packed file will have."""
        return self.packer.size

    def pack(self, write: Callable[[memoryview], object]) -> Verdict:
        """Passes the packed file to `write`, in blocks. Call it once.

        It raises InvalidArgument at the end if rounding moved a delta too far, so the file is good only on return.
        """
        with BackgroundHash() as hashed:
            for block in self.packer.blocks():
                hashed.update(block)
                write(block)
            digest = f"sha256:{hashed.hexdigest()}"
        loras = [change for change in self.changes if isinstance(change, Lora) and not change.only_bias]
        types = {lora.dtype for lora in loras}
        errors = self._judge_rounding(loras)
        worst = max(errors, key=errors.__getitem__, default="")
        modules = {change.module for change in self.changes}
        return Verdict(
            digest=digest,
            size_bytes=self.size,
            dtype=next((name for dtype, name in _DTYPE_NAMES.items() if dtype in types), "bfloat16"),
            ranks=tuple(sorted({lora.rank for lora in loras})),
            modules=tuple(sorted(set(map(_short_name, modules)))),
            module_count=len(modules),
            notes=self.findings.notes,
            warnings=tuple(self.findings.warnings),
            fp8_error=errors.get(worst),
            fp8_error_module=worst,
            profile_digest=self.profile_digest,
            text_changes=self.text_changes,
            base_fingerprint=self.base_fingerprint,
            ignored=tuple(sorted(self.findings.ignored)),
            task=self.task,
        )

    def _judge_rounding(self, loras: Sequence[Lora]) -> dict[str, float]:
        """Reports or refuses what rounding did to each delta, and returns the errors of the modules in FP8."""
        findings = self.findings
        fp8_errors: dict[str, float] = {}
        other_errors: dict[str, float] = {}
        for lora in loras:
            error = self.packer.errors.get(lora.module)
            if error is None:
                continue
            is_fp8 = lora.dtype == "F8_E4M3"
            (fp8_errors if is_fp8 else other_errors)[lora.module] = error
            if lora.module in self.packer.refactored:
                findings.note("Refactored before rounding, because the ranks cancel each other", lora.module)
            limit = ERROR_LIMITS[lora.dtype].refuse_above
            if error > limit:
                way_out = "Upload it without --fp8." if is_fp8 else "Save it in float32, from before training diverged."
                findings.refuse(
                    lora.module,
                    "ROUNDING_ERROR",
                    f"rounding its factors to {'FP8' if is_fp8 else '16 bits'} changes its delta by {error:.1%}, which "
                    f"is over the limit of {limit:.0%}. {way_out}",
                )
        findings.raise_problems()
        if any(other_errors.values()):
            worst = max(other_errors, key=other_errors.__getitem__)
            findings.note(f"In bfloat16, a delta is off by {other_errors[worst]:.2%} at worst", worst)
        return fp8_errors
