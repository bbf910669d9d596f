"""Adapters that PEFT saved after resize_token_embeddings, and PEFT's own reading of them."""

import copy
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from testkit.models import Reference, load_model


def make_resized_adapter(folder, base, size, *, save_embedding_layers="auto", **config):
    """Returns the Reference: the base, resized as a user would before loading the folder, with the adapter on it."""
    config = copy.deepcopy(config)  # PEFT edits the lists that it is given
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT's advice about tied and resized weights
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens([f"<new-{token}>" for token in range(len(tokenizer), size)])
        tokenizer.save_pretrained(folder)
        model = load_model(base)
        model.resize_token_embeddings(size, mean_resizing=False)
        model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | config))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.copy_((parameter.data + torch.randn_like(parameter) * 0.1).bfloat16())
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
        reference = Reference(base)
        reference.model.resize_token_embeddings(size, mean_resizing=False)
        reference.model = PeftModel.from_pretrained(reference.model, folder).eval()
    return reference
