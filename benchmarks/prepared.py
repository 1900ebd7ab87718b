#!/usr/bin/env python3
"""Times LoRA on 4 rows of 128 tokens through `step`, a prepared loop and a prepared SFTTrainer, in turns.

All clip the gradients. The interpreter needs the wheel, transformers, peft and TRL. The model is downloaded unless it
is a folder.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import soybean
from harness import describe_machine, duration, median_ratio, table, take_turns
from lora_step import loss
from pytorch_llama import padded_batch

WARM_STEPS = 3


def with_lora(name: str) -> tuple[Any, torch.optim.Optimizer]:
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)


def loop(name: str, batch: Any, keeps_output: bool) -> Callable[[], None]:
    model, optimizer = soybean.prepare(*with_lora(name), devices="cpu")

    def step() -> None:
        output = model(**batch) if keeps_output else {"loss": loss(model, batch)}
        output["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    batch = padded_batch([128] * 4, transformers.AutoConfig.from_pretrained(args.model).vocab_size)
    step = soybean.parallelize(*with_lora(args.model), loss, batch, devices="cpu", clip_norm=1.0)
    others: dict[str, Callable[[], object]] = {
        "step": lambda: step(batch),
        "a loop that keeps the loss": loop(args.model, batch, keeps_output=False),
        "a loop that keeps the whole output": loop(args.model, batch, keeps_output=True),
    }
    seconds: dict[str, list[float]] = {name: [] for name in (*others, "SFTTrainer")}
    turns = take_turns(list(others), WARM_STEPS + args.rounds)

    class Turns(transformers.TrainerCallback):  # type: ignore[misc]
        """A step of the trainer's lasts from the end of this call to its next."""

        start = time.perf_counter()

        def on_step_end(self, *given: Any, **named: Any) -> None:
            seconds["SFTTrainer"].append(time.perf_counter() - self.start)
            for _, (_, name) in zip(others, turns, strict=False):
                start = time.perf_counter()
                others[name]()
                seconds[name].append(time.perf_counter() - start)
            self.start = time.perf_counter()

    rows = datasets.Dataset.from_dict({"input_ids": batch["input_ids"].tolist() * (WARM_STEPS + args.rounds)})
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
        config = trl.SFTConfig(
            folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **sizes
        )
        trainer = trl.SFTTrainer(with_lora(args.model)[0], config, train_dataset=rows, callbacks=[Turns()])
        soybean.prepare(trainer, devices="cpu").train()
    warm = {name: own[WARM_STEPS:] for name, own in seconds.items()}
    print(describe_machine())
    lines = (
        [name, duration(statistics.median(own)), f"{median_ratio(own, warm['step']):.2f}"] for name, own in warm.items()
    )
    print(table(["through", "a step", "of step's time"], lines))


if __name__ == "__main__":
    main()
