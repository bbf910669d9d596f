"""Adapters as TRL's SFTTrainer leaves them, each with another change to its text. The data is model-written."""

import json

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer, clone_chat_template

from testkit.models import Reference, load_model

RECIPES = ("plain", "eos_token", "cloned_template", "modules_to_save", "trainable_tokens", "pad_only", "pad_resized")
_NEW_TOKENS = ["<think>", "</think>"]
_ANSWERS = {"Name a fruit.": "<think>Easy.</think>Fig.", "What is 12 + 30?": "<think>Add.</think>42."}
_OWN_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def train(recipe, base, folder):
    """Returns the trainer's output folder."""
    torch.manual_seed(0)
    model = load_model(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    lora = {}
    options = {}
    if recipe == "eos_token":
        options["eos_token"] = tokenizer.bos_token
    elif recipe == "cloned_template":
        source = AutoTokenizer.from_pretrained(base)
        source.add_special_tokens({"eos_token": "<|done|>", "extra_special_tokens": ["<|turn|>"]})
        source.chat_template = _OWN_TEMPLATE
        source.save_pretrained(folder / "template-source")
        path = str(folder / "template-source")
        if model.config.tie_word_embeddings:
            # Left to itself, the trainer would add the tied head to modules_to_save, which PEFT then cannot run.
            model, tokenizer, lora["trainable_token_indices"] = clone_chat_template(model, tokenizer, path)
        else:
            options["chat_template_path"] = path
    elif recipe in ("modules_to_save", "trainable_tokens"):
        tokenizer.add_tokens(_NEW_TOKENS)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        if recipe == "modules_to_save":
            lora["modules_to_save"] = ["embed_tokens", "lm_head"]
        else:
            lora["trainable_token_indices"] = tokenizer.convert_tokens_to_ids(_NEW_TOKENS)
    elif recipe.startswith("pad"):
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        if recipe == "pad_resized":
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in _ANSWERS.items()
    ]
    arguments = SFTConfig(
        output_dir=str(folder / recipe),
        max_steps=2,
        per_device_train_batch_size=1,
        learning_rate=2e-3,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = SFTTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_dict({"messages": chats}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **lora),
    )
    head = model.get_output_embeddings()
    if not hasattr(head, "bias"):  # TRL 1.20 asks for it, and PEFT's wrapper of a head with trainable tokens has none
        head.bias = None
    trainer.train()
    for name, parameter in trainer.model.named_parameters():
        if "lora_" in name:  # the store rounds factors to bf16, which would otherwise blur the comparison
            parameter.data = parameter.data.bfloat16().float()
    trainer.save_model()
    (folder / f"{recipe}.json").write_text(json.dumps({"rows": model.config.vocab_size}))
    return folder / recipe


class TrainedReference(Reference):
    """The folder as its author would load it: the base, resized as in training, then PEFT and the saved tokenizer."""

    def __init__(self, base, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        model = load_model(base)
        model.resize_token_embeddings(json.loads(folder.with_suffix(".json").read_text())["rows"], mean_resizing=False)
        self.model = PeftModel.from_pretrained(model, folder).eval()
