"""Classifiers and embedding adapters as PEFT and sentence-transformers save them, and those libraries' answers."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

_MODEL_CLASSES = {
    "SEQ_CLS": AutoModelForSequenceClassification,
    "TOKEN_CLS": AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": AutoModel,
}
_LORA = {"r": 8, "lora_alpha": 16, "target_modules": r".*layers\.\d+\.\w+\.\w*proj\w*"}


def load_for(task, base, labels=3):
    """Returns the base as transformers builds it for this PEFT task, in fp32."""
    head = {} if task == "FEATURE_EXTRACTION" else {"num_labels": labels}
    return _MODEL_CLASSES[task].from_pretrained(base, dtype=torch.float32, **head).eval()


def randomize(model, std=0.1):
    """Changes all that is trained. The factors get values that bf16 holds exactly, since the store rounds them."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * std
    round_factors(model)


def round_factors(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.bfloat16().float()


def make_head_adapter(folder, base, task="SEQ_CLS", *, labels=3, seed=0, std=0.1, **config):
    """Saves a PEFT adapter for SEQ_CLS, TOKEN_CLS or FEATURE_EXTRACTION."""
    torch.manual_seed(seed)
    model = get_peft_model(load_for(task, base, labels), LoraConfig(task_type=task, **_LORA | config))
    randomize(model, std)
    model.save_pretrained(folder)
    return Path(folder)


class HeadReference:
    """transformers with PEFT, in fp32. `pad_token_id` is what the trainer put into the model's config."""

    def __init__(self, base, adapter, labels=3, task=None, pad_token_id=None):
        self.task = task or json.loads((Path(adapter) / "adapter_config.json").read_text())["task_type"]
        model = load_for(self.task, base, labels)
        model.config.get_text_config().pad_token_id = pad_token_id
        self.model = PeftModel.from_pretrained(model, adapter).eval()

    @torch.no_grad()
    def __call__(self, ids):
        """Returns the logits, [labels] or [tokens, labels], or else the hidden states, [tokens, hidden]."""
        output = self.model(input_ids=torch.tensor([list(ids)]))
        return (output.last_hidden_state if self.task == "FEATURE_EXTRACTION" else output.logits)[0].numpy()


def make_sentence_model(base, *modules, chat=False, pooling="lasttoken", include_prompt=True, seed=0, **settings):
    """Returns a SentenceTransformer on the base with a random LoRA. `modules` follow its pooling."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    torch.manual_seed(seed)
    decoder = Transformer(str(base), model_kwargs={"dtype": torch.float32})
    decoder.tokenizer.pad_token = decoder.tokenizer.pad_token or decoder.tokenizer.eos_token
    if not chat:
        decoder.modality_config.pop("message", None)
    pool = Pooling(decoder.get_embedding_dimension(), pooling, include_prompt)
    model = SentenceTransformer(modules=[decoder, pool, *modules], device="cpu", **settings)
    model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", **_LORA))
    randomize(model)
    return model
