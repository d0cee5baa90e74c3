import runpy
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
    set_seed,
)

import tensorkeep as tk
from tensorkeep.integrations.transformers import RegistryCallback, export_pretrained
from tests.distributed.training import assert_equal, pack_bytes

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(48).reshape(12, 4) % 13
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def base(width=8):
    set_seed(0)
    sizes = {"vocab_size": 13, "hidden_size": width, "intermediate_size": width}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


def lora(**options):
    usual = {"task_type": "CAUSAL_LM", "r": 2, "lora_dropout": 0.2}
    return LoraConfig(target_modules=["q_proj", "v_proj"], **usual | options)


def with_a_head():
    return get_peft_model(base(), lora(modules_to_save=["lm_head"]))


def named():
    return get_peft_model(base(), lora(), "french")


def prompted():
    return get_peft_model(base(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def two_adapters():
    model = get_peft_model(base(), lora())
    model.add_adapter("french", lora(r=1))
    model.set_adapter("french")
    return model


def train(model, folder, callback=None, start=None, **options):
    usual = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.05, "report_to": []}
    small = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    quiet = {"use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(str(folder), **usual | small | quiet | options)
    callbacks = [callback] if callback else []
    trainer = Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=start and callback.restore(trainer, start))
    return model


def logits(model):
    return model.eval()(input_ids=TOKENS).logits[:, -4:]


@pytest.mark.parametrize("build", [with_a_head, named, prompted])
def test_a_saved_or_imported_adapter_loads_and_resuming_is_exact(registry, tmp_path, build):
    calm = train(build(), tmp_path / "exp", RegistryCallback(registry, "saved"))
    assert not torch.allclose(logits(calm), logits(build()))
    made = registry.import_path(tmp_path / "exp")
    assert [(each.run, each.step) for each in made] == [("exp", 2), ("exp", 4)]
    shutil.rmtree(tmp_path / "exp")
    for run in ("saved", "exp"):
        folder = export_pretrained(registry, run, tmp_path / "exported" / run)
        assert [path.name for path in folder.rglob("*.safetensors")] == [
            "adapter_model.safetensors"
        ]
        assert_equal(logits(PeftModel.from_pretrained(base(), folder)), logits(calm))

    resumed = train(build(), tmp_path / "exp", RegistryCallback(registry, "again"), "saved@2")
    assert_equal(resumed.state_dict(), calm.state_dict())


def test_each_of_several_adapters_is_exported_where_peft_puts_it(registry, tmp_path):
    calm = train(two_adapters(), tmp_path / "exp", RegistryCallback(registry, "saved"))
    assert {each.run for each in registry.import_path(tmp_path / "exp")} == {"exp"}
    for run in ("saved", "exp"):
        folder = export_pretrained(registry, run, tmp_path / "exported" / run)
        model = PeftModel.from_pretrained(base(), folder)
        model.load_adapter(str(folder / "french"), "french")
        assert_equal(model.state_dict(), calm.state_dict())
    resumed = train(two_adapters(), tmp_path / "b", RegistryCallback(registry, "b"), "saved@2")
    assert_equal(resumed.state_dict(), calm.state_dict())


def test_a_resumed_training_ends_with_the_best_adapter_from_before(registry, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    best |= {"save_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    train(with_a_head(), tmp_path / "exp", RegistryCallback(registry, "run"), **best)
    assert registry.get("run@best:eval_loss:max").step == 1
    shutil.rmtree(tmp_path / "exp")
    model = train(with_a_head(), tmp_path / "exp", RegistryCallback(registry, "b"), "run@3", **best)
    assert_equal(model.state_dict(), registry.weights("run@1"))


def test_the_frozen_base_is_stored_once_for_all_steps_and_runs(registry, tmp_path):
    size = sum(tensor.nbytes for tensor in base(256).state_dict().values())
    for name, rank in [("small", 1), ("large", 2)]:
        model = get_peft_model(base(256), lora(r=rank))
        train(model, tmp_path / name, RegistryCallback(registry, name))
    assert len(registry.checkpoints("default/")) == 4
    assert pack_bytes(tmp_path / "registry") < 1.25 * size


def test_an_adapter_beside_a_whole_model_is_not_mistaken_for_it(registry, tmp_path):
    model = get_peft_model(base(), lora(init_lora_weights=False))
    model.save_pretrained(tmp_path / "exp", safe_serialization=False)
    torch.save(model.state_dict(), tmp_path / "exp/pytorch_model.bin")
    registry.import_path(tmp_path / "exp")
    folder = export_pretrained(registry, "exp", tmp_path / "exported")
    assert_equal(logits(PeftModel.from_pretrained(base(), folder)), logits(model))


def test_a_peft_model_without_its_adapters_files_is_refused(registry, tmp_path):
    with registry.start_run("run") as run:
        run.save({"model": with_a_head(), "values": {}, "files": {}}, step=0)
    with pytest.raises(tk.MismatchError, match="not its adapter's own files"):
        export_pretrained(registry, "run", tmp_path / "exported")
    assert not (tmp_path / "exported").exists()


def test_a_module_of_ones_own_around_a_base_model_is_exported_whole(registry, tmp_path):
    model = nn.ModuleDict({"base_model": base(), "head": nn.Linear(13, 1)})
    with registry.start_run("run") as run:
        run.save({"model": model, "values": {}, "files": {}}, step=0)
    folder = export_pretrained(registry, "run", tmp_path / "exported")
    assert_equal(load_file(folder / "model.safetensors"), model.state_dict())


def test_the_example_learns_to_count_once(registry, tmp_path, monkeypatch, capsys):
    registry.start_run("sets-mirroring-off").close()
    monkeypatch.setenv("TENSORKEEP_URL", str(tmp_path / "registry"))
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/peft_lora.py"))
        assert "After 3, 4, 5 comes 6" in capsys.readouterr().out
    assert {each.step for each in registry.checkpoints("lora")} == {16, 32, 48}
