"""A Transformers Trainer, alone or with DDP. Stop it at any time, and run it again.

python examples/transformers_trainer.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/transformers_trainer.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import tensorkeep as tk
from tensorkeep.integrations.transformers import RegistryCallback, export_pretrained


def counting(size):
    rows = (torch.randint(32, (size, 1)) + torch.arange(8)) % 32
    return [{"input_ids": row, "labels": row} for row in rows]


set_seed(0)
config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
arguments = TrainingArguments(
    "trainer_output",
    use_cpu=True,
    max_steps=20,
    learning_rate=0.01,
    logging_steps=5,
    eval_strategy="steps",
    save_steps=5,
    save_total_limit=1,
    load_best_model_at_end=True,
)
registry = tk.Registry()
callback = RegistryCallback(registry, "transformers", keep=tk.Keep(last=2), resume=True)
trainer = Trainer(
    GPT2LMHeadModel(config),
    arguments,
    train_dataset=counting(128),
    eval_dataset=counting(16),
    callbacks=[callback],
)
trainer.train(resume_from_checkpoint=callback.restore(trainer))

if trainer.is_world_process_zero():
    folder = export_pretrained(registry, "transformers@best", "trainer_output/best")
    model = GPT2LMHeadModel.from_pretrained(folder)
    print("After 3, 4, 5 comes", model(torch.tensor([[3, 4, 5]])).logits[0, -1].argmax().item())
