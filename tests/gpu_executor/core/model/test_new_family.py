"""One file is all that a Llama-like family needs, from the store's packing to the engine's answer."""

import importlib
import sys

import pytest

from loradock.errors import FailedPrecondition
from loradock.model import families
from testkit.models import PROJECTIONS, make_adapter, make_model

PROMPT = [n % 251 for n in range(0, 210, 7)]
# transformers has Seed-OSS, and loradock does not serve it. Its output projection has a switch of its own for a bias.
SEED_OSS = """
from loradock.model import blocks
from loradock.model.family import Family


def _layer(config, index):
    qkv_bias = config.flag("attention_bias")
    attention = blocks.attention(config, index, qkv_bias=qkv_bias, output_bias=config.flag("attention_out_bias"))
    dense = blocks.dense(config, index, bias=config.flag("mlp_bias"))
    return blocks.layer(config, index, attention, dense)


_DEFAULTS = {"head_dim": 128, "attention_bias": True}
FAMILY = Family("seed_oss", "SeedOssForCausalLM", _DEFAULTS, lambda config: blocks.model(config, _layer))
"""


@pytest.fixture
def families_folder(tmp_path, monkeypatch):
    """A second folder of the package, so that the test writes nothing among the sources."""
    folder = tmp_path / "families"
    folder.mkdir()
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
    yield folder
    sys.modules.pop(f"{families.__name__}.seed_oss", None)


def test_family_added_as_one_file_is_packed_and_served_as_peft_would(families_folder, start, check, tmp_path):
    model = make_model(tmp_path / "model", "seed_oss", head_dim=32)
    adapter = make_adapter(
        tmp_path / "adapter", model, target_modules=[*PROJECTIONS, "lm_head"], modules_to_save=["input_layernorm"]
    )
    with pytest.raises(FailedPrecondition, match="'seed_oss' is not supported"):
        start(model=model)

    (families_folder / "seed_oss.py").write_text(SEED_OSS)
    importlib.invalidate_caches()
    engine = start({"a": adapter}, model)
    check(engine.generate(PROMPT), model=model)
    check(engine.generate(PROMPT, "a"), adapter, model)
