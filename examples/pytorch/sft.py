"""Fine-tunes a language model with TRL and QLoRA on the lines of a text file. It runs under torchrun too."""

import argparse

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed
from trl import SFTConfig, SFTTrainer

import soybean

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--out", default="adapter")
args = parser.parse_args()

set_seed(0)
in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, quantization_config=in_4_bits),
    SFTConfig(args.out, num_train_epochs=1, learning_rate=2e-4, logging_steps=1, pad_to_multiple_of=8, use_cpu=True),
    train_dataset=Dataset.from_text(args.text).filter(lambda row: row["text"].strip()),
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer = soybean.prepare(trainer)
trainer.train()
trainer.save_model()
