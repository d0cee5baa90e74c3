import shutil

import pytest
import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import tensorkeep as tk
from tensorkeep.integrations.transformers import RegistryCallback, export_pretrained
from tests.distributed.training import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(96).reshape(24, 4) % 13]
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "closeness"}


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 7:
            raise ZeroDivisionError


def trainer_with(folder, *callbacks, width=8, **options):
    """It saves every 2 of 10 steps. Closeness is highest at step 2."""
    set_seed(0)
    usual = {"max_steps": 10, "save_steps": 2, "logging_steps": 2, "eval_strategy": "steps"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_total_limit": 1, "learning_rate": 0.01}
    trainer = Trainer(
        GPT2LMHeadModel(
            GPT2Config(vocab_size=13, n_positions=4, n_embd=width, n_layer=1, n_head=2)
        ),
        TrainingArguments(str(folder), **usual | quiet | options),
        train_dataset=ROWS,
        eval_dataset=ROWS[:2],
        compute_metrics=lambda _: {
            "closeness": -abs(trainer.state.global_step - 2),
            "note": "text",
        },
        callbacks=list(callbacks),
    )
    return trainer


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    registry = tk.Registry(folder / "registry", mlflow=False)
    callback = RegistryCallback(registry, "run", keep=tk.Keep(last=2, optimizer_last=2))
    trainer = trainer_with(folder / "output", callback, **BEST)
    trainer.train(resume_from_checkpoint=callback.restore(trainer))
    return registry, trainer


def test_logs_arguments_and_checkpoints_are_recorded(calm):
    registry, trainer = calm
    run = registry.run("run")
    assert (run.status, run.config["max_steps"], run.config["model"]["n_embd"]) == (
        "finished",
        10,
        8,
    )
    losses = [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
    assert registry.history("run", "loss") == losses
    found = {each.step: each.metrics["eval_closeness"] for each in registry.checkpoints("run")}
    assert found == {2: 0, 8: -6, 10: -8}


def test_load_best_model_at_end_still_works(calm):
    registry, trainer = calm
    assert_equal(trainer.model.state_dict(), registry.weights("run@2"))


def test_from_pretrained_loads_an_export_with_its_weights_tied(calm, tmp_path):
    registry, trainer = calm
    folder = export_pretrained(registry, "run@best", tmp_path / "export")
    model, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_equal(model.state_dict(), trainer.model.state_dict())
    assert model.lm_head.weight is model.transformer.wte.weight


def test_resuming_without_the_trainers_folders_is_exact_and_finds_the_best(
    calm, registry, tmp_path
):
    output = tmp_path / "output"
    callback = RegistryCallback(registry, "run", keep=tk.Keep(last=1), resume=True)
    with pytest.raises(ZeroDivisionError):
        trainer_with(output, callback, Crash(), **BEST).train()
    callback.run.close()
    shutil.rmtree(output)

    callback = RegistryCallback(registry, "run", keep=tk.Keep(last=1), resume=True)
    with pytest.raises(tk.ConflictError, match="about to start from step 0"):
        trainer_with(output, callback, **BEST).train()
    trainer = trainer_with(output, callback, **BEST)
    trainer.train(resume_from_checkpoint=callback.restore(trainer))
    assert [attempt.restored_step for attempt in registry.attempts("run")] == [None, 6]
    assert_equal(registry.weights("run@10"), calm[0].weights("run@10"))
    assert_equal(trainer.model.state_dict(), calm[0].weights("run@2"))
    assert [path.name for path in output.rglob("checkpoint-*")] == ["checkpoint-2"]


def test_a_reference_starts_a_new_run_from_there(calm, tmp_path):
    registry, _ = calm
    callback = RegistryCallback(registry, "branch")
    trainer = trainer_with(tmp_path, callback)
    trainer.train(resume_from_checkpoint=callback.restore(trainer, "run@8"))
    assert [checkpoint.step for checkpoint in registry.checkpoints("branch")] == [10]
    assert_equal(registry.weights("branch"), registry.weights("run@10"))


def test_what_cannot_be_resumed_is_refused(calm, tmp_path):
    callback = RegistryCallback(calm[0], "other")
    with pytest.raises(tk.MismatchError, match="no optimizer state"):
        callback.restore(trainer_with(tmp_path, callback), "run@2")
    with pytest.raises(tk.MismatchError, match="does not fit the model"):
        callback.restore(trainer_with(tmp_path, callback, width=4), "run")
    trainer = trainer_with(tmp_path, callback)
    trainer.args.deepspeed = {"zero_optimization": {"stage": 3}}
    with pytest.raises(tk.InvalidInputError, match="not FSDP, DeepSpeed"):
        callback.restore(trainer, "run")
