"""Timing, memory and the tables that show them."""

import gc
import os
import random
import statistics
import threading
import time
from collections import defaultdict

import torch


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def settle():
    """So that no peer pays for what the one before it left undone."""
    gc.collect()
    os.sync()


def interleaved(names, rounds):
    """Shuffled, since a peer's time depends on what ran before it. Round -1 warms up."""
    chance = random.Random(0)
    for number in range(-1, rounds):
        for name in chance.sample(list(names), len(names)):
            yield number, name


class Timings(defaultdict):
    def __init__(self):
        super().__init__(list)

    def median(self, name):
        return statistics.median(self[name])

    def cell(self, name):
        if not self.get(name):
            return ""
        return f"{self.median(name):.3f} ({min(self[name]):.3f}–{max(self[name]):.3f})"


def extra_memory(action):
    """How far the resident memory of this process rises during the action, in bytes."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    gc.collect()
    before = peak = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    action()
    done.set()
    watcher.join()
    return max(peak, process.memory_info().rss) - before


def table(title, columns, rows):
    print(f"\n### {title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


class Targets(list):
    def add(self, what, measured, limit, unit="×"):
        verdict = "met" if measured <= limit else "**missed**"
        self.append([what, f"{measured:.3g} {unit}", f"at most {limit:.4g} {unit}", verdict])

    def add_floor(self, what, measured, floor, unit):
        verdict = "met" if measured >= floor else "**missed**"
        self.append([what, f"{measured:.0f} {unit}", f"at least {floor} {unit}", verdict])
