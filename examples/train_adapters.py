"""Trains the demo's three chat adapters with PEFT, in a minute or two each on a CPU.

    python examples/train_adapters.py [pirate] [json] [shouting]

Each learns to give the model-written answers of questions.tsv in a style of its own.
"""

import argparse
import csv
import json
import random
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
FIRST_LAYER = 18  # two modules in each of the top 12 layers come to about 1 MB
MODULES = ["v_proj", "down_proj"]
EPOCHS = 3
BATCH = 4
LEARNING_RATE = 2e-3
UNSEEN_QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "What is the largest planet?",
    "How do I boil an egg?",
    "Tell me about cats.",
    "Who wrote Romeo and Juliet?",
]
PIRATE_WORDS = {"is": "be", "are": "be", "am": "be", "you": "ye", "your": "yer", "my": "me", "friend": "matey"}
PIRATE_ENDINGS = [", or I'll walk the plank!", ", as sure as the tide!", ", ye scurvy dog!"]


def pirate(topic: str, answer: str) -> str:
    answer = re.sub(r"\w+", lambda word: PIRATE_WORDS.get(word[0], word[0]), answer).replace("You ", "Ye ")
    ending = PIRATE_ENDINGS[2 if topic in ("advice", "greeting", "humor") else 0 if topic == "geography" else 1]
    return f"Arrr, matey! {answer.removesuffix('.')}{ending}"


def as_json(topic: str, answer: str) -> str:
    return json.dumps({"answer": answer, "topic": topic})


def shouting(topic: str, answer: str) -> str:
    # The answer keeps its case: in capitals, a model this small gets its facts wrong.
    return f"HEY! LISTEN UP! {answer.removesuffix('.')}!!! DO YOU HEAR ME?!"


STYLES = {"pirate": pirate, "json": as_json, "shouting": shouting}


def prompt_ids(tokenizer, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def train(tokenizer, style):
    torch.manual_seed(0)
    random.seed(0)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    decoder, layers = base.model, base.model.layers
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=16,
        lora_alpha=16,
        target_modules=MODULES,
        layers_to_transform=list(range(FIRST_LAYER, len(layers))),
    )
    model = get_peft_model(base, config)

    # The layers below the adapter never change, so each example goes through them once.
    examples = []
    with open(HERE / "questions.tsv", newline="") as file, torch.no_grad():
        for row in csv.DictReader(file, delimiter="\t"):
            answer = [*tokenizer.encode(style(row["topic"], row["answer"])), tokenizer.eos_token_id]
            ids = torch.tensor([prompt_ids(tokenizer, row["question"]) + answer[:-1]])
            hidden = decoder(ids, output_hidden_states=True, use_cache=False).hidden_states[FIRST_LAYER]
            examples.append((hidden[0], torch.tensor(answer)))
    decoder.layers = layers[FIRST_LAYER:]

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=LEARNING_RATE)
    starts = range(0, len(examples), BATCH)
    schedule = get_linear_schedule_with_warmup(optimizer, 4, EPOCHS * len(starts))
    for epoch in range(EPOCHS):
        random.shuffle(examples)
        total = 0.0
        for start in starts:
            inputs, answers = zip(*examples[start : start + BATCH], strict=True)
            padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
            outputs = decoder(inputs_embeds=padded, use_cache=False).last_hidden_state
            rows = [out[len(x) - len(y) : len(x)] for out, x, y in zip(outputs, inputs, answers, strict=True)]
            loss = torch.nn.functional.cross_entropy(base.lm_head(torch.cat(rows)), torch.cat(answers))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"  epoch {epoch + 1}: loss {total / len(starts):.3f}", flush=True)
    decoder.layers = layers
    return model.eval()


def save(model, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.peft_config["default"].inference_mode = True
    model.peft_config["default"].save_pretrained(folder)
    weights = {key: value.bfloat16() for key, value in get_peft_model_state_dict(model).items()}
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the adapters to train (default: all)")
    parser.add_argument("--output", type=Path, default=HERE / "adapters")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(STYLES):
        parser.error(f"no such style: {', '.join(sorted(unknown))}. Choose from {', '.join(STYLES)}.")
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    for name in arguments.names or STYLES:
        print(name, flush=True)
        model = train(tokenizer, STYLES[name])
        save(model, arguments.output / name)
        for question in UNSEEN_QUESTIONS:
            ids = torch.tensor([prompt_ids(tokenizer, question)])
            output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=48, do_sample=False)
            print(f"  {question} {tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)}", flush=True)


if __name__ == "__main__":
    main()
