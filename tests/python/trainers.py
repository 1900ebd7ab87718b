"""Small runs of transformers' Trainer and of TRL's, with or without SoyBean. It is also a script for torchrun."""

import json
import sys
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from safetensors.torch import load_file
from twins import assert_same_changes, disturbed

import soybean

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "runs", "far", "away", "."]
TIMES = ("runtime", "per_second", "total_flos")


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate([*WORDS, "_"])}, "."))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".", pad_token="_")


def sentence(number):
    return " ".join((WORDS[:-1] * 2)[number % 7 : number % 7 + 3 + number % 3])


def llama(kind=transformers.LlamaForCausalLM):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS) + 1, "pad_token_id": len(WORDS), "eos_token_id": len(WORDS) - 1}
    return disturbed(kind(transformers.LlamaConfig(**sizes, **tokens, initializer_range=0.2, num_labels=3)))


def settings(folder, **more):
    steps = {
        "max_steps": 4,
        "logging_steps": 1,
        "save_steps": 2,
        "eval_steps": 2,
        "eval_strategy": "steps",
        "warmup_steps": 1,
    }
    batches = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    return (
        {"output_dir": str(folder), "learning_rate": 0.01, "adam_epsilon": 1e-4, "max_grad_norm": 0.5}
        | steps
        | batches
        | quiet
        | more
    )


def datasets_of(row):
    return {
        "train_dataset": datasets.Dataset.from_list([row(i) for i in range(48)]),
        "eval_dataset": datasets.Dataset.from_list([row(i) for i in range(4)]),
    }


def plain(folder, **more):
    words = tokenizer()
    return transformers.Trainer(
        llama(transformers.LlamaForSequenceClassification),
        transformers.TrainingArguments(**settings(folder, **more)),
        processing_class=words,
        compute_metrics=lambda found: {"score": float(found.predictions[range(4), found.label_ids].mean())},
        **datasets_of(lambda i: {**words(sentence(i), return_token_type_ids=False), "label": i % 3}),
    )


def lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def sft(folder, **more):
    args = trl.SFTConfig(**settings(folder, **more), max_length=12)
    return trl.SFTTrainer(llama(), args, processing_class=tokenizer(), **datasets_of(lambda i: {"text": sentence(i)}))


def dpo(folder, **more):
    rows = datasets_of(
        lambda i: {"prompt": sentence(i), "chosen": " " + sentence(i + 1), "rejected": " " + sentence(i + 2)}
    )
    return trl.DPOTrainer(
        llama(),
        args=trl.DPOConfig(**settings(folder, **more)),
        processing_class=tokenizer(),
        peft_config=lora(),
        **rows,
    )


def run(kind, folder, options=None, resume=None, **more):
    """With `options` it is prepared. Returns the logs."""
    torch.manual_seed(0)
    trainer = kind(folder, **more)
    if options is not None:
        soybean.prepare(trainer, **{"threads": 1} | options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    if options is not None:
        soybean.plan_of(trainer)
    return [{key: x for key, x in line.items() if not key.endswith(TIMES)} for line in trainer.state.log_history]


def saved(folder, step):
    folder = Path(folder, f"checkpoint-{step}")
    [weights] = folder.glob("*model.safetensors")
    moments = torch.load(folder / "optimizer.pt")["state"]
    return load_file(weights), {
        f"{i} {key}": x for i, own in moments.items() for key, x in own.items() if key != "step"
    }


def assert_same_run(ours, theirs, our_folder, their_folder, tolerance=1e-3):
    json.dumps(ours)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 100)
    for start, found, expected in zip(
        saved(their_folder, 2), saved(our_folder, 4), saved(their_folder, 4), strict=True
    ):
        assert found.keys() == expected.keys()
        if expected:
            assert_same_changes(start, found, expected, tolerance)


if __name__ == "__main__":
    for each, strategy in ((plain, "random:1"), (sft, "pipeline"), (dpo, "auto")):
        folders = [Path(sys.argv[1], f"{side} {each.__name__}") for side in ("ours", "theirs")]
        logs = run(each, folders[0], {"strategy": strategy}), run(each, folders[1])
        if soybean.rank() == 0:
            assert_same_run(*logs, *folders)
