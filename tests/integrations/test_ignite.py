import signal

import pytest
import torch
from ignite.engine import (
    DeterministicEngine,
    Engine,
    Events,
    State,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from ignite.handlers import EarlyStopping, LinearCyclicalScheduler, TerminateOnNan
from ignite.metrics import Loss
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import tensorkeep as tk
from tensorkeep.integrations.ignite import RegistryHandler
from tests.distributed.launching import launch
from tests.distributed.training import assert_equal
from tests.states import assert_same, saved

INPUTS = torch.arange(64.0).reshape(16, 4) / 64
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))
NEEDS_MAX_ITERS = pytest.mark.skipif(not hasattr(State(), "max_iters"), reason="an older Ignite")


def noisy(rows):
    inputs, targets = torch.utils.data.default_collate(rows)
    return inputs + torch.rand(4), targets


class Training:
    """An epoch has 4 iterations. The handler, if any, is attached before all the others."""

    def __init__(self, registry=None, name="run", loader=dict, accumulate=1, wrap=None, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        usual = {"batch_size": 4, "shuffle": True, "collate_fn": noisy}
        self.loader = DataLoader(DATA, **usual | loader())
        self.trainer = trainer = create_supervised_trainer(
            wrap(self.model) if wrap else self.model,
            optimizer,
            mse_loss,
            gradient_accumulation_steps=accumulate,
        )
        self.evaluator = create_supervised_evaluator(self.model, {"loss": Loss(mse_loss)})
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        by_epoch = LinearCyclicalScheduler(optimizer, "eps", 0.1, 0.001, cycle_size=20)
        self.state = {"model": self.model, "optimizer": optimizer, "trainer": trainer}
        self.state |= {"by_step": by_step, "by_epoch": by_epoch}
        if registry:
            options = {"evaluator": self.evaluator, "resume": True} | options
            self.handler = RegistryHandler(registry, name, self.state, **options)
            self.handler.attach(trainer)
        trainer.add_event_handler(Events.EPOCH_STARTED, by_epoch)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: by_step.step())
        self.on(Events.EPOCH_COMPLETED, lambda: self.evaluator.run(DataLoader(DATA, 16)))

    def on(self, event, handler):
        self.trainer.add_event_handler(event, handler)
        return self

    def signalled(self, iteration, number=signal.SIGTERM):
        if iteration:
            self.on(Events.ITERATION_STARTED(once=iteration), lambda: signal.raise_signal(number))
        return self

    def crashing(self, iteration):
        return self.on(Events.ITERATION_STARTED(once=iteration), lambda: 1 / 0)

    def run(self, **options):
        self.trainer.run(self.loader, **options or {"max_epochs": 3})
        return self

    def outcome(self):
        states = {key: each.state_dict() for key, each in self.state.items()}
        return states | {"epoch": self.trainer.state.epoch, "random": torch.get_rng_state()}


def steps(registry, run="run"):
    return [checkpoint.step for checkpoint in registry.checkpoints(run)]


def restored(registry, run="run"):
    return [attempt.restored_step for attempt in registry.attempts(run)]


def test_losses_and_scores_are_logged_and_the_policy_keeps_the_best(registry):
    training = Training(registry, keep=tk.Keep(last=1, best="loss:min"), config={"lr": 0.1})
    losses, scores = [], {4: 3.0, 8: 1.0, 12: 2.0, 16: 4.0}
    training.on(Events.ITERATION_COMPLETED, lambda engine: losses.append(engine.state.output))

    @training.evaluator.on(Events.EPOCH_COMPLETED)
    def score(engine):
        engine.state.metrics["loss"] = scores[training.trainer.state.iteration]
        engine.state.metrics |= {"dice": torch.tensor([0.5, 0.25]), "confusion": torch.eye(2)}

    training.run(max_epochs=4)
    assert registry.history("run", "train/loss") == [*enumerate(losses, start=1)]
    assert registry.history("run", "loss") == [*scores.items()]
    assert steps(registry) == [8, 16]
    expected = {"loss": 1, "dice/0": 0.5, "dice/1": 0.25, "train/loss": losses[7]}
    assert registry.get("run@best").metrics == expected
    assert (registry.run("run").status, registry.run("run").config) == ("finished", {"lr": 0.1})
    assert_equal(registry.weights("run"), training.model.state_dict())
    assert (training.handler.run, training.handler.name) == (None, "default/run")


def test_a_score_belongs_only_to_the_weights_that_earned_it_and_the_end_is_saved(registry):
    training = Training()
    evaluators = {"val": training.evaluator}
    handler = RegistryHandler(
        registry, "run", training.state, evaluator=evaluators, every_n_iterations=3
    )
    handler.attach(training.trainer)
    training.run(max_epochs=4)
    scored = {each.step: "val/loss" in each.metrics for each in registry.checkpoints("run")}
    assert scored == {3: False, 6: False, 9: False, 12: True, 15: False, 16: True}


def own_generator():
    return {"generator": torch.Generator().manual_seed(1)}


def a_worker():
    return {"num_workers": 1, "multiprocessing_context": "fork"}


@pytest.mark.parametrize(
    ("setup", "limits", "stops"),
    [
        ({}, {"max_epochs": 3}, [1, 4, 7]),
        ({"loader": own_generator}, {"max_epochs": 3}, [4, 6]),
        ({"loader": a_worker}, {"max_epochs": 2}, [4, 6]),
        ({"accumulate": 3}, {"max_epochs": 3}, [2, 4]),
        ({}, {"max_epochs": 4, "epoch_length": 3}, [3, 4, 7]),
        ({}, {"max_epochs": 2, "epoch_length": 6}, [5, 6]),
        pytest.param({}, {"max_iters": 10}, [9], marks=NEEDS_MAX_ITERS),
    ],
)
def test_a_training_that_is_stopped_anywhere_ends_as_one_without_the_handler(
    registry, setup, limits, stops
):
    calm = Training(**setup).run(**limits).outcome()
    for stop in stops:
        training = Training(registry, stop_on="TERM", **setup).signalled(stop).run(**limits)
        assert training.handler.interrupted
        assert (registry.get("run").step, registry.run("run").status) == (stop, "interrupted")
    for _ in range(2):  # The second has nothing left to do.
        assert_same(Training(registry, **setup).run(**limits).outcome(), calm)
    assert restored(registry) == [None, *stops, calm["trainer"]["iteration"]]
    assert len(steps(registry)) == len({*steps(registry)})
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_epochs_that_are_cut_short_resume_exactly(registry):
    def cutting(training):
        return training.on(Events.ITERATION_COMPLETED(once=2), Engine.terminate_epoch)

    calm = cutting(Training()).run().outcome()
    for stop in (2, 3, None):
        training = cutting(Training(registry, stop_on="TERM")).signalled(stop).run()
    assert restored(registry) == [None, 2, 3]
    assert_same(training.outcome(), calm)


def test_a_deterministic_engine_finds_its_own_place_in_the_data(registry):
    seen = []
    for stop in (6, 99):
        trainer = DeterministicEngine(lambda _, batch: seen.append(batch))
        trainer.on(Events.ITERATION_COMPLETED(once=stop))(Engine.terminate)
        RegistryHandler(registry, "run", {}, resume=True).attach(trainer)
        trainer.run(range(4), max_epochs=3)
    assert seen == [0, 1, 2, 3] * 3


def test_a_failed_training_resumes_exactly_and_can_be_made_longer(registry):
    calm = Training(registry, "calm").run(max_epochs=4).outcome()
    with pytest.raises(ZeroDivisionError):
        Training(registry).crashing(11).run()
    assert (registry.run("run").status, steps(registry)) == ("failed", [4, 8])
    assert_same(Training(registry).run(max_epochs=4).outcome(), calm)
    for metric in ("loss", "train/loss"):
        assert registry.history("run", metric) == registry.history("calm", metric)


def test_after_ctrl_c_the_same_engine_goes_on_from_its_last_checkpoint(registry):
    calm = Training().run().outcome()
    registry.start_run("run").close()
    training, signals = Training(registry, resume=False), [signal.SIGINT]
    training.on(
        Events.ITERATION_STARTED(once=6), lambda: signals and signal.raise_signal(signals.pop())
    )
    with pytest.raises(KeyboardInterrupt):
        training.run()
    assert (registry.run("run_1").status, steps(registry, "run_1")) == ("interrupted", [4])
    assert_same(training.run().outcome(), calm)
    assert (registry.run("run_1").status, steps(registry, "run_1")) == ("finished", [4, 8, 12])


def test_a_later_run_goes_on_if_the_engine_does_and_is_a_new_one_if_it_starts_again(registry):
    training = Training(registry, resume=False).run(max_epochs=1).run(max_epochs=2)
    training.on(Events.ITERATION_COMPLETED(once=2), Engine.interrupt).run(max_epochs=2)
    assert registry.run("run_1").status == "running"
    training.run(max_epochs=2)
    assert (steps(registry), steps(registry, "run_1")) == ([4, 8], [4, 8])
    assert [len(restored(registry, name)) for name in ("run", "run_1")] == [2, 1]


def test_a_signal_in_the_last_iteration_leaves_the_run_finished(registry):
    training = Training(registry, stop_on="TERM").signalled(12).run()
    assert (registry.run("run").status, training.handler.interrupted) == ("finished", False)


@pytest.mark.parametrize(
    ("event", "status"),
    [(Events.ITERATION_STARTED(once=6), "finished"), (Events.EPOCH_STARTED(once=2), "failed")],
)
def test_an_error_that_the_user_handles_fails_the_run_only_if_it_ends_it(registry, event, status):
    Training(registry).on(event, lambda: 1 / 0).on(Events.EXCEPTION_RAISED, lambda _: None).run()
    assert registry.run("run").status == status


def test_early_stopping_saves_and_nan_does_not(registry):
    training = Training(registry, every_n_epochs=5)
    stopper = EarlyStopping(1, lambda _: -training.trainer.state.epoch, training.trainer)
    training.evaluator.add_event_handler(Events.COMPLETED, stopper)
    training.run()
    assert (steps(registry), registry.run("run").status) == ([8], "finished")

    training = Training(registry, "nan", every_n_iterations=1)
    training.on(Events.ITERATION_STARTED(once=3), lambda: training.model[0].bias.data.div_(0))
    training.on(Events.ITERATION_COMPLETED, TerminateOnNan()).run()
    assert steps(registry, "nan") == [1, 2]


def test_terminate_after_an_iteration_saves_and_the_training_can_go_on(registry):
    def until(step, *given):
        return Training(*given).on(Events.ITERATION_COMPLETED(once=step), Engine.terminate).run()

    until(6, registry)
    assert_same(until(8, registry).outcome(), until(8).outcome())
    Training(registry).run()
    assert (steps(registry), restored(registry)) == ([4, 6, 8, 12], [None, 6, 8])


def test_plain_values_and_the_engines_own_keys_come_back(registry):
    for epochs in (2, 3):
        training = Training(registry)
        training.state["seen"], trainer = 0, training.trainer
        trainer.state_dict_user_keys.append("alpha")
        trainer.state.alpha = 1.0

        @trainer.on(Events.EPOCH_COMPLETED)
        def count(engine, state=training.state):
            state["seen"] += 1
            engine.state.alpha /= 2

        training.run(max_epochs=epochs)
    assert (training.state["seen"], trainer.state.alpha) == (3, 0.125)


def test_restore_from_starts_a_new_run_at_any_checkpoint(registry):
    calm = Training(registry).run().outcome()
    assert_same(Training(registry, "fork", restore_from="run@4").run().outcome(), calm)
    assert steps(registry, "fork") == [8, 12]
    assert registry.get("fork").parents == (registry.get("run@4").ref,)


def test_what_cannot_be_resumed_is_an_error_and_never_a_restart(registry):
    Training(registry, keep=tk.Keep(last=3, optimizer_last=1)).run()
    saved(registry, Training().model, "bare")
    for options, error, message in [
        ({"restore_from": "typo"}, tk.NotFoundError, "typo"),
        ({"restore_from": "run@4"}, tk.MismatchError, "slimmed"),
        ({"restore_from": "bare"}, tk.MismatchError, "not saved by RegistryHandler"),
        ({"restore_from": "run", "loader": lambda: {"batch_size": 8}}, tk.MismatchError, "had 4"),
    ]:
        with pytest.raises(error, match=message):
            Training(registry, "next", **options).run()
        assert (steps(registry, "next"), registry.run("next").status) == ([], "failed")


def test_bad_arguments_are_refused_before_anything_is_written(registry, tmp_path):
    training = Training(registry)
    for state, options, message in [
        (training.model, {}, "`state` is a dict"),
        ({"ignite": 1}, {}, "uses itself"),
        ({}, {"evaluator": [training.evaluator]}, "`evaluator` takes"),
        ({}, {"every_n_epochs": 0}, "at least 1"),
        ({}, {"keep": 3}, "Keep"),
        ({}, {"stop_on": "NEVER"}, "takes signals"),
    ]:
        with pytest.raises(tk.InvalidInputError, match=message):
            RegistryHandler(registry, "run", state, **options)
    for engine, message in [(training.evaluator, "to the trainer"), (training.trainer, "already")]:
        with pytest.raises(tk.InvalidInputError, match=message):
            training.handler.attach(engine)
    assert not (tmp_path / "registry").exists()


def stop_with_ddp(url, token):
    rank = torch.distributed.get_rank()

    def train(registry=None, stop=None):
        sampler = DistributedSampler(DATA)
        loader = {"batch_size": 2, "shuffle": False, "sampler": sampler}
        wrap = nn.parallel.DistributedDataParallel
        training = Training(registry, "ignite", loader.copy, wrap=wrap, stop_on="TERM")
        torch.manual_seed(rank)
        training.on(Events.EPOCH_STARTED, lambda engine: sampler.set_epoch(engine.state.epoch))
        return training.signalled(stop if rank else None).run()

    calm, registry = train().outcome(), tk.Registry(url, token=token)
    stopped = train(registry, 6)
    assert_same(train(registry).outcome(), calm)
    return stopped.trainer.state.iteration, stopped.handler.interrupted


def test_through_a_server_all_ranks_stop_when_one_is_signalled_and_resume_exactly(server):
    assert launch(2, stop_with_ddp, server.url, server.token("train")) == [(6, True)] * 2
    assert restored(server.registry, "ignite") == [None, 6]
    assert steps(server.registry, "ignite") == [4, 6, 8, 12]
