import shutil
import signal
import sys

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
from tests.distributed.launching import launch
from tests.distributed.training import assert_equal
from tests.support import has, uncompiled

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(96).reshape(24, 4) % 13]
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "closeness"}


def needs_transformers(release):
    return pytest.mark.skipif(not has("transformers", release), reason="this Trainer cannot do it")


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
        TrainingArguments(str(folder), report_to="none", **usual | quiet | options),
        train_dataset=ROWS,
        eval_dataset=ROWS[:2],
        compute_metrics=lambda _: {
            "closeness": -abs(trainer.state.global_step - 2),
            "note": "text",
            "classes": {"f1": [0.25, 0.5], "names": ["cat", "dog"]},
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


def test_nested_metrics_and_lists_are_recorded_without_their_text(calm):
    registry, _ = calm
    assert registry.history("run", "eval_classes/f1/1") == [(n, 0.5) for n in range(2, 11, 2)]
    classes = {k: v for k, v in registry.get("run").metrics.items() if "classes" in k}
    assert classes == {"eval_classes/f1/0": 0.25, "eval_classes/f1/1": 0.5}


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


@pytest.fixture
def _eager():
    with uncompiled():
        yield


@needs_transformers("4.49")
@pytest.mark.usefixtures("_eager")
def test_resuming_with_an_8_bit_optimizer_is_exact(registry, tmp_path):
    options = {"width": 32, "optim": "adamw_torch_8bit", "max_steps": 3, "eval_strategy": "no"}
    calm = trainer_with(tmp_path / "calm", RegistryCallback(registry, "calm"), **options)
    calm.train()
    callback = RegistryCallback(registry, "run")
    trainer = trainer_with(tmp_path / "output", callback, **options)
    trainer.train(resume_from_checkpoint=callback.restore(trainer, "calm@2"))
    assert_equal(trainer.model.state_dict(), calm.model.state_dict())


class Signal(TrainerCallback):
    """Sends the last rank SIGTERM during a step."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if (state.global_step + 1, args.process_index + 1) == (self.step, args.world_size):
            signal.raise_signal(signal.SIGTERM)


EPOCHS = {"save_strategy": "epoch", "eval_strategy": "epoch"}
ON_BEST = {"save_strategy": "best", "metric_for_best_model": "closeness"}


@pytest.mark.parametrize(
    ("step", "options", "saved", "scored"),
    [
        (5, {}, [2, 4, 5], False),
        (4, EPOCHS, [3, 4], False),
        (6, EPOCHS, [3, 6], True),
        pytest.param(4, ON_BEST, [2, 4], True, marks=needs_transformers("4.47")),
    ],
)
def test_stop_on_saves_the_step_once_and_resuming_is_exact(
    registry, tmp_path, step, options, saved, scored
):
    options = options | {"max_steps": 7}
    calm = trainer_with(tmp_path / "calm", **options)
    calm.train()
    callback = RegistryCallback(registry, "run", resume=True, stop_on=[signal.SIGTERM])
    trainer_with(tmp_path, callback, Signal(step), **options).train()
    assert [each.step for each in registry.checkpoints("run")] == saved
    assert ("eval_loss" in registry.get("run").metrics) == scored
    assert (registry.run("run").status, callback.interrupted) == ("interrupted", True)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    trainer = trainer_with(tmp_path, callback, Signal(7), **options)
    trainer.train(resume_from_checkpoint=callback.restore(trainer))
    assert (registry.run("run").status, callback.interrupted) == ("finished", False)
    assert_equal(trainer.model.state_dict(), calm.model.state_dict())


def test_the_trainers_own_answer_to_sigterm_is_refused_beside_stop_on(registry, tmp_path):
    trainer = trainer_with(tmp_path, RegistryCallback(registry, "run", stop_on="TERM"))
    trainer.args.enable_jit_checkpoint = True
    with pytest.raises(tk.InvalidInputError, match="enable_jit_checkpoint"):
        trainer.train()


def stop_with_ddp(folder, url, token):
    callback = RegistryCallback(tk.Registry(url, token=token), "gpt", resume=True, stop_on="TERM")
    ddp, ends = {"max_steps": 4, "ddp_backend": "gloo"}, []
    calm = trainer_with(folder / "calm", **ddp)
    calm.train()
    for step in (3, None):
        trainer = trainer_with(folder / str(step), callback, Signal(step), **ddp)
        trainer.train(resume_from_checkpoint=callback.restore(trainer))
        ends.append((trainer.state.global_step, callback.interrupted))
    assert_equal(trainer.model.state_dict(), calm.model.state_dict())
    assert "mlflow" not in sys.modules
    return ends


@needs_transformers("4.47")  # 4.46 fails to load any optimizer with DDP on the CPU.
def test_through_a_server_all_ranks_stop_when_one_is_signalled_and_resume_exactly(server, tmp_path):
    ends = launch(2, stop_with_ddp, tmp_path, server.url, server.token("train"), timeout=None)
    assert ends == [[(3, True), (4, False)]] * 2
    assert [attempt.restored_step for attempt in server.registry.attempts("gpt")] == [None, 3]
