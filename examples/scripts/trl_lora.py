"""Fine-tunes distilgpt2 with TRL and LoRA. It knows nothing of gradaudit."""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--mean-of-means", action="store_true", help="a mistake, with --accumulate")
options = parser.parse_args()

TEXT = "a heron stood in the shallows for an hour and caught nothing that anyone could see"
data = Dataset.from_dict({"text": [" ".join(TEXT.split()[i % 5 : 7 + i % 9]) for i in range(32)]})

# Dropout would draw other masks for micro-batches than for a whole batch.
model = AutoModelForCausalLM.from_pretrained(
    "distilbert/distilgpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
)
arguments = SFTConfig(
    "adapter",
    per_device_train_batch_size=4 // options.accumulate,
    gradient_accumulation_steps=options.accumulate,
    bf16=torch.cuda.is_available(),
    save_steps=1,
)
adapter = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
trainer = SFTTrainer(model, arguments, train_dataset=data, peft_config=adapter)
if options.mean_of_means:
    trainer.model_accepts_loss_kwargs = False  # It then keeps the count of tokens to itself.
trainer.train()
