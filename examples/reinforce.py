"""Reinforcement learning against a running server: sample there, train here, push, and sample the new version.

    loradock serve --model HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/reinforce.py

The reward is the share of an answer's words that have at most three letters, so the model learns to use short ones. The
questions are the model-written ones of questions.tsv.
"""

import argparse
import csv
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from loradock.client import Client, Generation

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS_A_STEP = 2
SAMPLES = 8  # of each question
MAX_TOKENS = 8
LEARNING_RATE = 5e-3


def sample(client: Client, adapter: str, question: str, seed: int) -> Generation:
    chat = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": question}]
    return client.generate(chat, adapter=adapter, n=SAMPLES, max_tokens=MAX_TOKENS, temperature=1, seed=seed, echo=True)


def reward(text: str) -> float:
    words = text.split()
    return sum(word.isalpha() and len(word) <= 3 for word in words) / max(len(words), 1)


def rewards_of(group: Generation) -> torch.Tensor:
    return torch.tensor([reward(choice.text) for choice in group.choices])


def logprobs_of(model: torch.nn.Module, group: Generation) -> torch.Tensor:
    """Of each whole answer, with gradients."""
    answers = [torch.tensor(choice.token_ids) for choice in group.choices]
    answers = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=-100)
    prompts = torch.tensor(group.prompt.token_ids).expand(SAMPLES, -1)
    inputs = torch.cat([prompts, answers[:, :-1].clamp(min=0)], dim=1)
    logits = model(input_ids=inputs, logits_to_keep=answers.shape[1]).logits
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
    return -losses.view_as(answers).sum(dim=1)


def train(client: Client, name: str, steps: int) -> None:
    torch.manual_seed(0)
    random.seed(0)
    with open(Path(__file__).with_name("questions.tsv"), newline="") as file:
        questions = [row["question"] for row in csv.DictReader(file, delimiter="\t")]
    config = LoraConfig(
        r=8, lora_alpha=16, target_modules=["v_proj", "down_proj"], layers_to_transform=[*range(20, 30)]
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)

    def push() -> str:
        version = client.upload_tensors(name, get_peft_model_state_dict(model), config, keep=3).version
        return f"{name}@{version.version}"

    adapter = push()
    for step in range(1, steps + 1):
        with ThreadPoolExecutor(QUESTIONS_A_STEP) as threads:  # so that they share a batch
            asked = random.sample(questions, QUESTIONS_A_STEP)
            calls = [threads.submit(sample, client, adapter, question, random.getrandbits(32)) for question in asked]
        groups = [call.result() for call in calls]
        print(
            f"step {step}: {adapter} has a mean reward of {torch.cat([*map(rewards_of, groups)]).mean():.2f}",
            flush=True,
        )
        for group in groups:
            rewards = rewards_of(group)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)  # within the group, as in GRPO
            (-advantages * logprobs_of(model, group)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        adapter = push()
    print(f"Trained {adapter}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--name", default="plain")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    with Client(arguments.address) as connected:
        train(connected, arguments.name, arguments.steps)
