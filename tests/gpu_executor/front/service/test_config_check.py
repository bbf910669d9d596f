import json
import subprocess
import sys

from transformers import AutoConfig

from loradock.model.families import served_families
from testkit.shapes import write_config

AS_THE_FRONT = """
import json, pathlib, sys
from gpu_executor.front.service.config_check import check_config
from gpu_executor.front.torchless import torch_hidden
from loradock.errors import FailedPrecondition
from loradock.model_files import ModelFiles

refusals = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    try:
        with torch_hidden():
            check_config(ModelFiles(folder))
    except FailedPrecondition as error:
        refusals[folder.name] = str(error)
assert "torch" not in sys.modules
print(json.dumps(refusals))
"""


def test_without_torch_each_family_passes_and_what_transformers_refuses_is_named(tmp_path):
    for family in served_families():
        AutoConfig.for_model(family).save_pretrained(tmp_path / family)
    assert "__float__" in (tmp_path / "granitemoehybrid/config.json").read_text()
    write_config(tmp_path / "mlp_bias", AutoConfig.for_model("llama").to_dict() | {"mlp_bias": "false"})
    refusals = json.loads(subprocess.check_output([sys.executable, "-c", AS_THE_FRONT, tmp_path]))
    assert list(refusals) == ["mlp_bias"]
    assert refusals["mlp_bias"].startswith("config.json: ") and "mlp_bias" in refusals["mlp_bias"]
