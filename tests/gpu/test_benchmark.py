import os
import re
import subprocess
import sys

from tests.support import needs

_ABSENT = ["mlflow", "pandas", "psutil", "pytest", "sklearn", "streamlit", "transformers"]


def test_the_gpu_benchmark_runs_on_the_cpu_without_the_full_install():
    needs("torch", "2.9")
    code = f"import sys; sys.modules.update(dict.fromkeys({_ABSENT}))\n"
    code += "import tests.gpu.test_cuda, benchmarks.gpu\n"
    code += "benchmarks.gpu.main(['--device=cpu', '--layers=1', '--rounds=1'])"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert re.findall(r"^\| ([^|]+) \| \d+\.\d{3} \(", printed, re.MULTILINE) == [
        *("tensorkeep", "limit: copy into a reused buffer", "dcp.async_save, reused stager"),
        *("tensorkeep", "safetensors"),
    ]
    assert re.search(r"\| no GPU \| -?\d+ MB \|", printed)
