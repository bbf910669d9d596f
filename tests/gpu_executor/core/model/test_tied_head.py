"""Where a config says that the head is tied, the store, the loader and the memory plan believe the checkpoint."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from adapter_store.validation import validate
from gpu_executor.core.runner import startup
from loradock.errors import InvalidArgument
from loradock.settings import MIB
from testkit.engine import LocalEngine
from testkit.models import make_model
from testkit.odd_adapters import CASES, adapter_files, read_adapter, write_adapter

PROMPT = [5, 200, 17, 3, *range(40, 60), 5]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
NOT_IN_PEFT = "tied-tokens-and-lora-head"  # PEFT itself refuses it where the two weights differ
VOCABULARY_CASES = [name for name, case in CASES.items() if case.base == "tied" and name != NOT_IN_PEFT]


def declare_tied(source, folder, change=None):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    if change:
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def bases(tiny_llama, tmp_path_factory):
    """All say that they are tied. They are named for what the checkpoint holds."""
    root = tmp_path_factory.mktemp("tied")
    changes = {
        "different head": None,
        "equal head": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        "no head": lambda tensors: tensors.pop(HEAD),
        "head alone": lambda tensors: tensors.pop(EMBEDDING),
    }
    return {name: declare_tied(tiny_llama, root / name, change) for name, change in changes.items()}


@pytest.mark.parametrize(
    ("base", "case"),
    [
        *(("different head", case) for case in VOCABULARY_CASES),
        ("equal head", "tied-changed-embedding-copy"),
        ("head alone", "tied-changed-embedding-copy"),
    ],
)
@pytest.mark.parametrize("device", ["cpu"])
def test_adapter_on_the_vocabulary_equals_peft_whatever_the_checkpoint_holds(base, case, bases, start, tmp_path):
    adapter, reference = CASES[case].build(tmp_path, bases[base])
    answer = start({"a": adapter}, bases[base]).generate(PROMPT, "a", max_tokens=2, prompt_logprobs=True)
    assert answer.prompt_logprobs == pytest.approx(reference.prompt_logprobs(PROMPT).tolist(), abs=1e-3)


@pytest.mark.parametrize("device", ["cpu"])
def test_head_in_a_shard_of_its_own_is_found(start, check, tmp_path):
    sharded = make_model(tmp_path / "sharded", shard_size="40KB")
    base = declare_tied(sharded, tmp_path / "base")
    adapter, _ = CASES["tied-head"].build(tmp_path / "adapter", base)
    check(start({"a": adapter}, base).generate(PROMPT, "a"), adapter, base)


def test_memory_plan_counts_the_head_only_if_it_is_loaded(bases, tiny_llama, monkeypatch):
    monkeypatch.setattr(startup, "_free_memory", lambda hardware: 16 * MIB)  # little enough for a head to show

    def pool_size(model):
        return LocalEngine(model, self_check=False, max_batch=8, max_step_tokens=64).runner.pool.size

    untied = pool_size(tiny_llama)
    tied = pool_size(bases["no head"])
    assert untied < tied
    assert pool_size(bases["different head"]) == untied
    assert pool_size(bases["equal head"]) == tied


def test_store_needs_no_base_weights_for_plain_factors_or_to_refuse(bases, tiny_adapters, tmp_path):
    base = shutil.copytree(bases["different head"], tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    assert validate(adapter_files(tiny_adapters["a"]), str(base)).module_count == 14

    adapter, _ = CASES["tied-embedding"].build(tmp_path / "adapter", bases["different head"])
    tensors, config = read_adapter(adapter)
    write_adapter(adapter, tensors, config | {"use_dora": True})
    with pytest.raises(InvalidArgument, match="DoRA"):
        validate(adapter_files(adapter), str(base))
