"""Trains the demo's classifier with PEFT, in about a minute on a CPU.

    python examples/train_router.py

It learns which team should get a support ticket, from the model-written, model-labelled examples in tickets.tsv. A
quarter of them are held out, and the saved adapter's accuracy on those is printed at the end.
"""

import argparse
import csv
import random
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from train_adapters import BASE, FIRST_LAYER, HERE, MODULES, save
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

LABELS = ["billing", "bug", "shipping", "account"]
RANK = 4  # which comes to about 300 kB
EPOCHS = 8
BATCH = 8
LEARNING_RATE = 2e-3

Ticket = tuple[torch.Tensor, int]  # token ids as [1, tokens], and the label's index


def read_tickets(tokenizer, split: str) -> list[Ticket]:
    with open(HERE / "tickets.tsv", newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["split"] == split]
    return [(torch.tensor([tokenizer.encode(row["text"])]), LABELS.index(row["label"])) for row in rows]


def load_base():
    names = {"id2label": dict(enumerate(LABELS)), "label2id": {label: n for n, label in enumerate(LABELS)}}
    return AutoModelForSequenceClassification.from_pretrained(BASE, dtype=torch.float32, **names)


def train(tickets: list[Ticket]):
    torch.manual_seed(0)
    random.seed(0)
    base = load_base()
    torch.nn.init.zeros_(base.score.weight)  # a random head would start out sure of wrong labels
    decoder, layers = base.model, base.model.layers
    config = LoraConfig(
        task_type="SEQ_CLS",
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=MODULES,
        layers_to_transform=list(range(FIRST_LAYER, len(layers))),
    )
    model = get_peft_model(base, config)

    # The layers below the adapter never change, so each example goes through them once.
    with torch.no_grad():
        examples = [
            (decoder(ids, output_hidden_states=True, use_cache=False).hidden_states[FIRST_LAYER][0], label)
            for ids, label in tickets
        ]
    decoder.layers = layers[FIRST_LAYER:]

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=LEARNING_RATE)
    starts = range(0, len(examples), BATCH)
    schedule = get_linear_schedule_with_warmup(optimizer, 4, EPOCHS * len(starts))
    for epoch in range(EPOCHS):
        random.shuffle(examples)
        total = 0.0
        for start in starts:
            inputs, labels = zip(*examples[start : start + BATCH], strict=True)
            padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
            outputs = decoder(inputs_embeds=padded, use_cache=False).last_hidden_state
            last = torch.stack([out[len(x) - 1] for out, x in zip(outputs, inputs, strict=True)])
            loss = torch.nn.functional.cross_entropy(base.score(last), torch.tensor(labels), label_smoothing=0.05)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"  epoch {epoch + 1}: loss {total / len(starts):.3f}", flush=True)
    decoder.layers = layers
    return model.eval()


@torch.no_grad()
def count_correct(folder: Path, tickets: list[Ticket]) -> int:
    model = PeftModel.from_pretrained(load_base(), folder).eval()
    return sum(model(input_ids=ids).logits.argmax().item() == label for ids, label in tickets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=HERE / "adapters")
    folder = parser.parse_args().output / "router"
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = train(read_tickets(tokenizer, "train"))
    save(model, folder)
    model.config.save_pretrained(folder)  # it has the labels' names, which PEFT does not save
    held_out = read_tickets(tokenizer, "test")
    print(f"{count_correct(folder, held_out)} of {len(held_out)} held-out tickets get the right label.")


if __name__ == "__main__":
    main()
