"""What only a GPU can show. Without one, those that can run on the CPU do."""

import copy
import json
import subprocess
import sys
import time
import unittest

import h5py
import numpy as np
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.evaluate.inference import predict
from tests.gpu.devices import DEVICE, HAS_GPU, Case, needs_gpu


def layers():
    width = 4096 if HAS_GPU else 64
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(4)), nn.LayerNorm(16)).to(DEVICE)


class OnDevice(Case):
    def saved(self, state):
        with self.registry.start_run("r") as run:
            return run.save(state, step=0).result()

    def in_new_process(self, code):
        """Returns what it prints. It finds the registry as `registry`."""
        start = "import sys, torch, tensorkeep as tk\n"
        start += "registry = tk.Registry(sys.argv[1], mlflow=False)\n"
        command = [sys.executable, "-c", start + code, self.registry.url]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    def test_weights_arrive_on_the_device_in_the_dtype(self):
        model = layers()
        weights = self.registry.weights(self.saved(model), device=DEVICE, dtype=torch.float16)
        self.assert_same(weights, copy.deepcopy(model).half().state_dict())

    def test_a_state_with_its_optimizer_and_generators_comes_back(self):
        def state():
            model = layers()
            optimizer = torch.optim.AdamW(model.parameters())
            return {"model": model, "optimizer": optimizer, "random": tk.RandomState()}

        def step(state):
            for parameter in state["model"].parameters():
                parameter.grad = torch.randn_like(parameter)
            state["optimizer"].step()
            return state["model"].state_dict()

        before, after = state(), state()
        step(before)
        with self.registry.start_run("r") as run:
            run.save(before, step=1)
            expected = step(before)
            run.restore(after)
        self.assert_same(step(after), expected)

    def test_bare_amp_does_not_overflow_where_bfloat16_would_not(self):
        model = nn.Linear(1, 1, bias=False).to(DEVICE, torch.bfloat16)
        nn.init.constant_(model.weight, 2.0**10)
        assert predict(model, [torch.tensor([2.0**10])], DEVICE, True).item() == 2.0**20

    @needs_gpu
    def test_eval_scores_classes_and_masks_in_each_precision(self):
        image = np.random.default_rng(0).choice([-1, 1], (4, 1, 8, 8)).astype("f4")
        with h5py.File(self.folder / "data.h5", "w") as file:
            file.update(image=image, masks=(image[:, 0] > 0).astype("u1"))
            file["classes"] = (image[:, 0, 0, 0] > 0).astype("u1")
        (self.folder / "nets.py").write_text(
            "from torch import nn\n"
            "def masks(*_): return nn.Conv2d(1, 2, 1, bias=False)\n"
            "def classes(*_):\n"
            "    net = masks()\n"
            "    net.register_forward_hook(lambda _, __, scores: scores[:, :, 0, 0])\n"
            "    return net\n"
        )
        self.saved({"weight": torch.tensor([-1.0, 1]).view(2, 1, 1, 1)})
        for kind, metric, amp in [
            ("classes", "accuracy", []),
            ("classes", "accuracy", ["--amp"]),
            ("masks", "dice", ["--amp", "float16"]),
            ("masks", "dice", ["--amp", "bfloat16"]),
        ]:
            command = [sys.executable, "-m", "tensorkeep", "--url", self.registry.url, "eval", "r"]
            command += ["--model", f"nets:{kind}", "--data", "data.h5", "--input", "image"]
            command += ["--label", kind, "--device", DEVICE.type, "--json", *amp]
            done = subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE, check=True)
            assert json.loads(done.stdout)["metrics"][f"eval/{metric}"] == 1

    @needs_gpu
    def test_the_copy_is_ordered_between_the_steps_around_it(self):
        model = layers()
        for background in (True, False):
            run = self.registry.start_run("r", resume=True)
            with run, torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda.synchronize()
                torch.cuda._sleep(10**9)
                for parameter in model.parameters():
                    parameter.fill_(1)
                run.save(model, step=0, background=background)
                for parameter in model.parameters():
                    parameter.fill_(2)
            assert all((tensor == 1).all() for tensor in self.registry.weights("r").values())

    @needs_gpu
    def test_loading_makes_no_second_copy_on_the_gpu(self):
        model, target = layers(), layers()
        checkpoint = self.saved(model)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.registry.load_into(target, checkpoint)
        assert torch.cuda.max_memory_allocated() - before < 1 << 20
        self.assert_same(target.state_dict(), model.state_dict())

    @needs_gpu
    def test_log_does_not_wait_for_the_gpu(self):
        loss = torch.tensor(0.5, device="cuda")
        with self.registry.start_run("r") as run:
            torch.cuda.set_sync_debug_mode("error")
            try:
                run.log({"loss": loss}, step=0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            loss.zero_()
            assert run.stats["loss"].mean == 0.5
        assert self.registry.history("r", "loss") == [(0, 0.5)]

    @needs_gpu
    def test_a_graph_can_be_captured_while_values_and_a_save_are_written(self):
        x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
        with self.registry.start_run("r") as run:
            run.save(layers(), step=0)
            run.log({"loss": x}, step=0)
            with torch.cuda.graph(graph):
                x += 1
                time.sleep(1.5)  # The metrics are written once a second.
                with self.assertRaisesRegex(tk.InvalidInputError, "CUDA graph"):
                    run.log({"loss": x}, step=1)
            graph.replay()
            run.log({"loss": x}, step=1)
        assert self.registry.history("r", "loss") == [(0, 1), (1, 2)]

    @needs_gpu
    def test_a_device_side_assert_is_reported_as_one(self):
        printed = self.in_new_process(
            "run, x = registry.start_run('r'), torch.ones(1, device='cuda')\n"
            "bad = x[torch.tensor([9], device='cuda')]\n"
            "import time; time.sleep(1)\n"
            "try: run.log({'loss': bad}, step=0)\n"
            "except RuntimeError as error: print(error)\n"
        )
        assert "device-side assert" in printed

    @needs_gpu
    def test_a_seed_from_before_cuda_starts_does_not_undo_a_restore(self):
        torch.cuda.init()
        self.saved({"random": tk.RandomState()})
        printed = self.in_new_process(
            "torch.manual_seed(123)\n"
            "with registry.start_run('r', resume=True) as run:\n"
            "    run.restore({'random': tk.RandomState()})\n"
            "print(torch.rand(1, device='cuda').item())\n"
        )
        assert float(printed) == torch.rand(1, device="cuda").item()

    @unittest.skipUnless(torch.cuda.device_count() > 1, "there is no second GPU")
    def test_work_on_the_second_gpu_makes_no_context_on_the_first(self):
        self.saved({"w": torch.ones(9)})
        printed = self.in_new_process(
            "weights = registry.weights('r', device='cuda:1')\n"
            "with registry.start_run('r', resume=True) as run:\n"
            "    run.save(weights, step=1, metrics={'loss': weights['w'][0]})\n"
            "print(torch._C._cuda_hasPrimaryContext(0))\n"
        )
        assert printed == "False\n"

    @needs_gpu
    def test_an_index_past_the_last_gpu_is_refused(self):
        with self.assertRaisesRegex(tk.DeviceError, "no GPU with index"):
            tk.pick_device(f"cuda:{torch.cuda.device_count()}")
