"""Runs TRL's GRPOTrainer with its samples from a running server, which gets each step's policy as a new version.

    loradock serve --model HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/grpo.py

The reward is the fraction of an answer's words that have at most three letters. The questions are the model-written
ones of questions.tsv.
"""

import argparse
import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict
from trl import GRPOConfig, GRPOTrainer

from loradock.client import Client, Generation


def make_rollout_func(client: Client, name: str):
    def rollout_func(prompts: list, trainer: GRPOTrainer) -> dict:
        model = trainer.accelerator.unwrap_model(trainer.model)
        pushed = client.upload_tensors(name, get_peft_model_state_dict(model), model.peft_config["default"], keep=3)

        def sample(prompt: list) -> Generation:
            return client.generate(
                prompt,
                adapter=f"{name}@{pushed.version.version}",
                max_tokens=trainer.args.max_completion_length,
                temperature=trainer.args.temperature,
                top_k=trainer.args.top_k,
                top_p=trainer.args.top_p,
                repetition_penalty=trainer.args.repetition_penalty,
                processed_logprobs=True,
                echo=True,
            )

        with ThreadPoolExecutor(len(prompts)) as threads:  # so that they share a batch
            answers = list(threads.map(sample, prompts))  # TRL has repeated each prompt `num_generations` times
        return {
            "prompt_ids": [list(answer.prompt.token_ids) for answer in answers],
            "completion_ids": [list(answer.token_ids) for answer in answers],
            "logprobs": [list(answer.choices[0].logprobs) for answer in answers],
        }

    return rollout_func


def short_words(completions: list, **_) -> list[float]:
    answers = [completion[0]["content"].split() for completion in completions]
    return [sum(len(word) <= 3 for word in words) / max(len(words), 1) for words in answers]


def train(client: Client, model: str, name: str, steps: int, output: str) -> None:
    with open(Path(__file__).with_name("questions.tsv"), newline="") as file:
        chats = [[{"role": "user", "content": row["question"]}] for row in csv.DictReader(file, delimiter="\t")]
    config = GRPOConfig(
        output,
        max_steps=steps,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=16,
        learning_rate=2e-3,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        model,
        reward_funcs=short_words,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": chats}),
        peft_config=LoraConfig(r=8, target_modules=["v_proj", "down_proj"]),
        rollout_func=make_rollout_func(client, name),
    ).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the server's base model")
    parser.add_argument("--name", default="grpo")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="grpo-output")
    arguments = parser.parse_args()
    with Client(arguments.address) as connected:
        train(connected, arguments.model, arguments.name, arguments.steps, arguments.output)
