"""What the name of a file or folder says: its run, step and metrics."""

import re
from dataclasses import dataclass

SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".tar", ".bin", ".safetensors", ".pyt", ".torch")

_SUFFIX = re.compile(
    rf"(?:{'|'.join(map(re.escape, SUFFIXES))})*(?:\.index\.json|\.[A-Za-z]\w*)?$", re.I
)
_START, _END = r"(?<![A-Za-z0-9])", r"(?![A-Za-z0-9]|\.\d)"
_DATE = re.compile(
    rf"{_START}20\d\d[-_]?[01]\d[-_]?[0-3]\d(?:[-_T]\d\d(?:[-_:.]?\d\d){{1,2}})?(?!\d)"
)
# A second number, as in "epoch3-500", is a batch or a score. It does not name another run.
_COUNT = rf"[-_= ]?(\d{{1,18}}|\d{{1,6}}k)(?:[-_](?:batch[-_=]?)?(\d{{1,18}})(\.\d+)?)?{_END}"
_STEP = re.compile(rf"{_START}(?:global_?)?(?:steps?|iter(?:s|ation)?|it){_COUNT}", re.I)
_EPOCH = re.compile(rf"{_START}(?:epochs?|ep|e){_COUNT}", re.I)
_NUMBERED = re.compile(rf"{_START}(?:checkpoint|ckpt|model|snapshot|recovery){_COUNT}", re.I)
_REPEATS = "seed|fold|run|version|exp|trial|rank|split"
_LEADING = re.compile(rf"^(\d{{1,18}})(?=[-_](?!{_REPEATS})[a-z])", re.I)
_TRAILING = re.compile(r"(?<![A-Za-z0-9])(?<!\d\.)(\d{1,18})[-_. ]*$")
_NOT_A_STEP = re.compile(rf"{_START}(?:{_REPEATS})[-_=]$", re.I)
_VERSION = re.compile(
    r"(?:(?<=last-)|(?<=\d-)|(?<=best-))v\d+$|(?: - Copy| copy(?: \d+)?)?(?: \(\d+\))?$"
)

MEASURES = (
    "loss|acc|accuracy|prec|precision|recall|err|error|score|metric|mae|mse|rmse|f1|iou|miou|dice"
    "|auc|auroc|map|psnr|ssim|ppl|perplexity|bleu|wer|cer|fid|reward|fitness"
)
_QUALIFIERS = r"(?:(?:val|valid|validation|train|test|eval|dev|key|mean|avg|top\d)[_.]?)*"
_NUMBER = r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|-?inf|nan)(?![A-Za-z0-9])"
_METRICS = (
    # Lightning: after another `key=value-`, everything up to the `=` is the name.
    re.compile(rf"(?<=\0-)([A-Za-z]\w*)={_NUMBER}", re.I),
    re.compile(rf"{_START}({_QUALIFIERS}(?:{MEASURES})\d?)={_NUMBER}", re.I),
    re.compile(rf"{_START}({_QUALIFIERS}(?:{MEASURES}))[-_]?(\d+\.\d+){_END}", re.I),
    re.compile(rf"{_START}((?!lr|wd){_QUALIFIERS}[A-Za-z][A-Za-z0-9]*)=(-?\d+\.\d+)$", re.I),
)
# What a file is the best by, as in "best_val_loss" or "best_coco_bbox_mAP".
_BEST_BY = re.compile(
    rf"{_START}best[-_]?(?:coco_|bbox_|segm_)*{_QUALIFIERS}(?:{MEASURES})(?:_top\d|\d)?{_END}", re.I
)
_LAST = {"last", "latest", "final"}
_GENERIC = _LAST | {
    *("best", "end", "checkpoint", "checkpoints", "ckpt", "ckpts", "chkpt", "snapshot"),
    *("snapshots", "model", "models", "network", "weights", "state", "dict", "saved", "pytorch"),
    *("out", "output", "outputs", "logs", "lightning", "epoch", "pt", "pth"),
}


@dataclass(frozen=True)
class Hints:
    """`family` is what is left of a name without steps, metrics and words such as "checkpoint"."""

    family: str
    step: int | None
    epoch: int | None
    number: int | None  # A number that no word explains, as in "detector_500".
    metrics: dict[str, float]
    last: bool
    batch: int | None  # How far into its epoch, as in "epoch3-500".

    @property
    def position(self) -> int | None:
        return next((n for n in (self.step, self.epoch, self.number) if n is not None), None)


def stem(file_name: str) -> str:
    """A file's name without its suffixes, such as `.pth.tar`."""
    return _SUFFIX.sub("", file_name, count=1) or file_name


def hints(name: str) -> Hints:
    """Read a file's stem or a folder's name."""
    # What has been understood is replaced by NUL, which no file name holds.
    text = _DATE.sub("\0", _VERSION.sub("", name))
    text, step = _take(_STEP, text)
    within = _EPOCH.search(text)
    batch = int(within[2]) if within and within[2] and not within[3] else None
    text, epoch = _take(_EPOCH, text)
    metrics = {}
    while match := next(filter(None, (pattern.search(text) for pattern in _METRICS)), None):
        metrics[match[1]] = float(match[2])
        text = f"{text[: match.start()]}\0{text[match.end() :]}"
    text = re.sub(r"(?:^|(?<=[-_]))\d+\.\d+$", "\0", _BEST_BY.sub("\0", text))
    last = not _LAST.isdisjoint(re.split(r"[^a-z]+", text.lower()))

    number = None
    if step is None and epoch is None:
        text, number = _take(_NUMBERED, text)
        match = _TRAILING.search(text.rstrip("\0-_. "))
        if number is None and match and not _NOT_A_STEP.search(text[: match.start()]):
            text, number = text[: match.start()], int(match[1])
        if number is None:
            text, number = _take(_LEADING, text)
    return Hints(_trimmed(text), step, epoch, number, metrics, last, batch)


def _take(pattern: re.Pattern[str], text: str) -> tuple[str, int | None]:
    """Blank out a pattern's matches, and return the text with the number in the first one."""
    match = pattern.search(text)
    if not match:
        return text, None
    return pattern.sub("\0", text), int(match[1].lower().replace("k", "000"))


def _trimmed(text: str) -> str:
    """Remove generic words from both ends. One in the middle is part of the name."""
    pieces = re.split(r"([-_. ()\0]+)", text)
    kept = [i for i in range(0, len(pieces), 2) if pieces[i].lower() not in {"", *_GENERIC}]
    middle = "".join(pieces[kept[0] : kept[-1] + 1]) if kept else ""
    return re.sub(r"[-_. ]*\0[-_. \0]*", "-", middle)
