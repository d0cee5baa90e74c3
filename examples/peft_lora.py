"""LoRA with a Transformers Trainer. Stop it at any time, and run it again.

python examples/peft_lora.py
"""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import tensorkeep as tk
from tensorkeep.integrations.transformers import RegistryCallback, export_pretrained


def base():
    """Stands for `from_pretrained`: the same weights at each call."""
    set_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


lora = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", lora_dropout=0.1)
model = get_peft_model(base(), lora)
rows = (torch.randint(32, (128, 1)) + torch.arange(8)) % 32
arguments = TrainingArguments(
    "peft_output",
    use_cpu=True,
    num_train_epochs=3,
    learning_rate=0.01,
    logging_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    report_to="none",
)
registry = tk.Registry()
callback = RegistryCallback(registry, "lora", resume=True)
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
trainer.train(resume_from_checkpoint=callback.restore(trainer))

if trainer.is_world_process_zero():
    folder = export_pretrained(registry, "lora", "peft_output/adapter")
    tuned = PeftModel.from_pretrained(base(), folder)
    print("After 3, 4, 5 comes", tuned(torch.tensor([[3, 4, 5]])).logits[0, -1].argmax().item())
