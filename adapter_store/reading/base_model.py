"""What the store knows of a base model: its shapes, and on demand the weights that uploads carry copies of."""

from dataclasses import dataclass

import numpy as np

from adapter_store.reading.findings import Refusal
from adapter_store.reading.tensors import TensorFile
from loradock.errors import FailedPrecondition
from loradock.model_files import ModelFiles, default_model_id
from loradock.settings import MIB
from loradock.shapes import ModelShape


@dataclass(frozen=True)
class BaseModel:
    id: str
    files: ModelFiles
    shape: ModelShape

    @classmethod
    def open(cls, source: str, model_id: str = "") -> "BaseModel":
        files = ModelFiles.open(source)
        return cls(model_id or default_model_id(source), files, ModelShape.from_config(files.config()))

    def weight(self, module: str) -> tuple[TensorFile, np.ndarray] | None:
        """The embedding, the head or a norm. None if it is quantised, so that no copy can equal it."""
        expected: tuple[int, ...]
        if self.shape.modules[module].kind == "norm":
            names = [f"model.{module}.weight".replace(".q_", ".self_attn.q_").replace(".k_", ".self_attn.k_")]
            expected = (self.shape.modules[module].out_features,)
        else:
            names = ["model.embed_tokens.weight", "lm_head.weight"]
            if not self.shape.tied_embeddings:
                names = [names[module == "lm_head"]]
            expected = (self.shape.vocab_size, self.shape.hidden_size)
        for name in names:
            for path in self.files.weight_files(name):
                try:
                    file = TensorFile(path, max_header_size=100 * MIB, max_tensors=1_000_000)
                except Refusal as error:
                    raise FailedPrecondition(f"{path.name} of the base model is unusable: {error}") from None
                if (tensor := file.tensors.get(name)) and tensor.shape == expected:
                    return (file, tensor.values) if tensor.dtype in ("F32", "F16", "BF16") else None
        raise FailedPrecondition(f"The base model's checkpoint has no {names[0]} of shape {list(expected)}.")
