"""Fine-tunes distilgpt2 with Hugging Face's Trainer. It knows nothing of gradaudit."""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--mean-of-means", action="store_true", help="a mistake, with --accumulate")
options = parser.parse_args()

LINES = [
    "The tide went out and left the boats leaning on the mud.",
    "Bread rises slowly in a cold kitchen.",
    "Nobody had wound the clock.",
    "She counted the sheep twice, got two different numbers, and went back to the gate.",
    "Rain again.",
    "The last train leaves a little before midnight on weekdays.",
    "A map is of little use in fog.",
    "He mended the fence with wire and a good deal of patience.",
]

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
data = []
for line in LINES:
    row = tokenizer(line, padding="max_length", max_length=20, truncation=True, return_tensors="pt")
    ids, mask = row["input_ids"][0], row["attention_mask"][0]
    data.append(
        {"input_ids": ids, "attention_mask": mask, "labels": torch.where(mask > 0, ids, -100)}
    )

# Dropout would draw other masks for micro-batches than for a whole batch.
model = AutoModelForCausalLM.from_pretrained(
    options.model, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
)
if options.mean_of_means:
    model.accepts_loss_kwargs = False  # Trainer then keeps the batch's count of tokens to itself.

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4 // options.accumulate,
        gradient_accumulation_steps=options.accumulate,
        torch_compile=options.compile,
        max_steps=2,
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=data).train()
