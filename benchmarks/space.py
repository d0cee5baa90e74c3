"""How much disk checkpoints take."""

import shutil
import time
from collections import Counter

import torch
from zipnn import ZipNN

import tensorkeep as tk
from benchmarks.measuring import table
from benchmarks.peers import files
from tensorkeep.store import delta
from tensorkeep.store.packs import BLOCK, RAW

APART = 20


def on_disk(folder):
    return sum(path.stat().st_size for path in files(folder))


def _weights(workload, dtype):
    return {n: p.detach().to("cpu", dtype, copy=True) for n, p in workload.model.named_parameters()}


def _raw(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors.values()]).view(torch.uint8)


def _zipnn(raw, dtype):
    coder = ZipNN(input_format="byte", bytearray_dtype=str(dtype).removeprefix("torch."))
    return len(coder.compress(raw.numpy().tobytes())) / len(raw)


def _codec_speed(old, new, width):
    """Bytes for each second of CPU, to code and to decode."""
    seconds = Counter()
    for data, base in zip(old.split(BLOCK), new.split(BLOCK), strict=True):
        block = base.clone()
        start = time.process_time()
        codec, coded = delta.encode(data.numpy().data, base.numpy().data, width)
        middle = time.process_time()
        assert codec != RAW
        delta.decode(memoryview(coded), codec, block.numpy().data)
        seconds.update(code=middle - start, decode=time.process_time() - middle)
        assert torch.equal(block, data)
    return len(old) / seconds["code"], len(old) / seconds["decode"]


def deltas(before, after, folder, targets):
    rows = []
    for dtype, label, limit in ((torch.float32, "fp32", 0.60), (torch.bfloat16, "bf16", 0.20)):
        old, new = ({name: t.to(dtype) for name, t in side.items()} for side in (before, after))
        registry = tk.Registry(folder / "pair", mlflow=False)
        with registry.start_run("pair") as run:
            run.save(old, step=0)
            run.save(new, step=APART)
        registry.compact()
        back = registry.load("pair@0")
        old, new = _raw(old), _raw(new)
        assert torch.equal(_raw(back), old)
        ours = (on_disk(folder / "pair" / "store") - len(new)) / len(old)
        shutil.rmtree(folder / "pair")
        alone, xor = _zipnn(old, dtype), _zipnn(old ^ new, dtype)
        code, decode = (speed / 1e6 for speed in _codec_speed(old, new, dtype.itemsize))
        rows.append(
            [label, *(f"{x:.3f}" for x in (ours, xor, alone)), f"{code:.0f}", f"{decode:.0f}"]
        )
        targets.add(f"{label} weights as deltas, against raw", ours, limit)
        targets.add(f"{label} weights as deltas, against XOR with ZipNN", ours / xor, 1)
        targets.add_floor(
            f"{label} coding and decoding, the slower", min(code, decode), 200, "MB/s"
        )
    table(
        f"Weights {APART} steps apart, as a fraction of their raw size",
        [
            "",
            "tensorkeep",
            "XOR, then ZipNN",
            "ZipNN",
            "coding, MB/s a core",
            "decoding, MB/s a core",
        ],
        rows,
    )


def fifteen(workload, folder, targets):
    """The deltas are those between the last two of the fifteen."""
    registry = tk.Registry(folder / "fifteen", mlflow=False)
    with registry.start_run("r", keep=tk.Keep(last=15, optimizer_last=2)) as run:
        for number in range(1, 16):
            before = _weights(workload, torch.float32) if number == 15 else None
            for _ in range(APART):
                workload.step()
            run.save(workload.state(), step=number * APART)
    torch.save(workload.state(), file := folder / "one.pt")
    theirs = 15 * file.stat().st_size
    file.unlink()
    registry.gc(empty_trash=True)
    slimmed, start = on_disk(folder / "fifteen"), time.process_time()
    registry.compact()
    seconds, ours = time.process_time() - start, on_disk(folder / "fifteen")
    assert registry.verify().ok
    shutil.rmtree(folder / "fifteen")
    sizes = {
        "torch.save files": theirs,
        "tensorkeep, optimizer_last=2": slimmed,
        f"and compacted, in {seconds:.0f} CPU seconds": ours,
    }
    table(
        f"15 checkpoints of {workload.name}, {APART} steps apart",
        ["", "GB", "fraction"],
        [[name, f"{size / 1e9:.2f}", f"{size / theirs:.3f}"] for name, size in sizes.items()],
    )
    targets.add("15 checkpoints, compacted, against torch.save", ours / theirs, 0.33)
    deltas(before, _weights(workload, torch.float32), folder, targets)
    return sizes


def frozen(workload, folder, targets, count=10):
    backbone = sum(tensor.nbytes for tensor in workload.model.resnet.state_dict().values())
    with tk.Registry(folder / "frozen", mlflow=False).start_run("r") as run:
        for step in range(count):
            workload.step()
            run.save(workload.state(), step=step)
    ours, least = on_disk(folder / "frozen"), backbone + count * (workload.size - backbone)
    shutil.rmtree(folder / "frozen")
    sizes = {"whole files": count * workload.size, "the backbone once, and what changed": least}
    table(
        f"{count} checkpoints of {workload.name}",
        ["", "MB"],
        [[name, f"{size / 1e6:.1f}"] for name, size in (sizes | {"tensorkeep": ours}).items()],
    )
    targets.add(
        "frozen backbone, above the backbone once and what changed",
        (ours / least - 1) * 100,
        1,
        "%",
    )
