"""What the GPU's tests share. They use unittest, since a GPU's host may lack pytest."""

import tempfile
import unittest
from pathlib import Path

import torch

import tensorkeep as tk

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
needs_gpu = unittest.skipUnless(HAS_GPU, "there is no CUDA GPU")


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.registry = tk.Registry(self.folder / "registry", mlflow=False)

    def assert_same(self, ours, theirs):
        torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)
