import torch


def cut_at(threshold):
    """The weights of a classifier that says class 1 from `threshold` up, for whole numbers.

    On the numbers 0 to 9, of class 1 from 5 up, it errs |threshold - 5| times.
    """
    return {"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([float(threshold), 0.5])}
