"""Classifiers, reward models and embedding adapters as their trainers leave them. The data is model-written."""

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DataCollatorForTokenClassification, Trainer, TrainingArguments

from testkit.heads import load_for, make_sentence_model, round_factors

TICKETS = {"I was charged twice.": 0, "The app crashes.": 1, "Where is my parcel?": 2}
LABELS = ("billing", "bug", "shipping")
PROMPTS = {"query": "query: ", "document": "passage: "}
_BRIEFLY = {
    "max_steps": 2,
    "per_device_train_batch_size": 3,
    "learning_rate": 2e-2,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
_LORA = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]}


def _trained(trainer):
    trainer.train()
    round_factors(trainer.model)
    trainer.save_model()
    return trainer.model.eval()


def train_classifier(base, folder, task="SEQ_CLS"):
    """Follows transformers' guide, which pads with the end token. Returns the model as training left it."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    model = load_for(task, base, len(LABELS))
    model.config.pad_token_id = tokenizer.pad_token_id
    rows = [dict(tokenizer(text)) | {"labels": label} for text, label in TICKETS.items()]
    collator = None
    if task == "TOKEN_CLS":
        rows = [row | {"labels": [id % len(LABELS) for id in row["input_ids"]]} for row in rows]
        collator = DataCollatorForTokenClassification(tokenizer)
    model = get_peft_model(model, LoraConfig(task_type=task, **_LORA))
    arguments = TrainingArguments(str(folder), **_BRIEFLY)
    return _trained(Trainer(model, arguments, collator, Dataset.from_list(rows), processing_class=tokenizer))


def train_reward_model(base, folder):
    """Follows TRL's guide, which gives no task_type."""
    from trl import RewardConfig, RewardTrainer

    torch.manual_seed(0)

    def answered(answer):
        return [[{"role": "user", "content": text}, {"role": "assistant", "content": answer}] for text in TICKETS]

    return _trained(
        RewardTrainer(
            str(base),
            args=RewardConfig(str(folder), **_BRIEFLY),
            train_dataset=Dataset.from_dict({"chosen": answered("Sorry!"), "rejected": answered("No.")}),
            peft_config=LoraConfig(modules_to_save=["score"], **_LORA),
        )
    )


def train_sentence_model(base, folder, **options):
    """Trains a LoRA, a dense module and a normalising one with sentence-transformers' own trainer."""
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    model = make_sentence_model(base, Dense(64, 24), Normalize(), prompts=dict(PROMPTS), **options)
    return _trained(
        SentenceTransformerTrainer(
            model,
            SentenceTransformerTrainingArguments(str(folder), **_BRIEFLY),
            Dataset.from_dict({"anchor": list(TICKETS), "positive": list(LABELS)}),
            loss=MultipleNegativesRankingLoss(model),
        )
    )
