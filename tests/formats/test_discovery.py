import pytest

from tensorkeep.formats.discovery import discover
from tensorkeep.formats.filenames import hints, stem


@pytest.mark.parametrize(
    ("name", "family", "position", "metrics"),
    [
        ("checkpoint-epoch999-end.tar", "", 999, {}),
        ("network_tumor_key_metric=0.7312.pt", "tumor", None, {"key_metric": 0.7312}),
        ("epoch=3-step=1200-v1.ckpt", "", 1200, {}),
        ("epoch=03-my_own=0.31-val_acc=0.90.ckpt", "", 3, {"my_own": 0.31, "val_acc": 0.9}),
        ("best_model_12_accuracy=0.9.pt", "", 12, {"accuracy": 0.9}),
        ("unet_e12_dice0.81.pth", "unet", 12, {"dice": 0.81}),
        ("val_loss=-1.5e-3.ckpt", "", None, {"val_loss": -0.0015}),
        ("model_best.pth.tar", "", None, {}),
        ("net_g_5000.pth", "net_g", 5000, {}),
        ("0005000.pt", "", 5000, {}),
        ("resnet20-12fca82f.th", "resnet20-12fca82f", None, {}),
        ("model_0.7312.pt", "", None, {}),
        ("model_2024-01-05_12-30-00.pt", "", None, {}),
        ("fold_3.pt", "fold_3", None, {}),
        ("gan.critic.pt", "gan.critic", None, {}),
        ("ema_100 (1).pt", "ema", 100, {}),
        ("Checkpoint_7.PT", "", 7, {}),
        ("checkpoint-epoch012-500.tar", "", 12, {}),
        ("epoch_2_batch_100.pt", "", 2, {}),
        ("epoch_2_0.91_ema.pt", "ema", 2, {}),
        ("recovery-11-500.pth.tar", "", 11, {}),
        ("seed_1_epoch_2.pt", "seed_1", 2, {}),
        ("20_net_G.pth", "net_G", 20, {}),
        ("2_fold.pt", "2_fold", None, {}),
        ("3d_unet.pt", "3d_unet", None, {}),
        ("model_20k.pt", "", 20_000, {}),
        ("vit_21k.pt", "vit_21k", None, {}),
        ("best_val_loss.pt", "", None, {}),
        ("best_metric_model.pth", "", None, {}),
        ("best_coco_bbox_mAP_epoch_2.pth", "", 2, {}),
        ("best_mapper.pt", "mapper", None, {}),
        ("unet epoch 12 copy 2.pt", "unet", 12, {}),
        ("unet_12 - Copy (2).pt", "unet", 12, {}),
        ("unet (final).pt", "unet", None, {}),
    ],
)
def test_what_a_name_says(name, family, position, metrics):
    found = hints(stem(name))
    assert (found.family, found.position, found.metrics) == (family, position, metrics)


# Each tree lies in a folder named "lab": its files, then each run's positions and configs.
TREES = {
    "one run is named after its folder": (
        "resnet_epoch1.pt resnet_epoch2.pt last.pt train.yaml notes.txt",
        {"lab": ([1, 2, None], ["train.yaml"])},
    ),
    "equal file names in two folders": (
        "a/checkpoints/net_1.pt a/config.yaml b/checkpoints/net_1.pt b/.hydra/config.yaml",
        {"a": ([1], ["a/config.yaml"]), "b": ([1], ["b/.hydra/config.yaml"])},
    ),
    "several runs in one folder": (
        "models/network_tumor_key_metric=0.7.pt models/network_tumor_1_key_metric=0.8.pt"
        " tumor/config.yaml tumor_1/config.yaml",
        {"tumor": ([None], ["tumor/config.yaml"]), "tumor_1": ([None], ["tumor_1/config.yaml"])},
    ),
    "unrelated files": (
        "alex.pth model.pt other.yaml",
        {"alex": ([None], []), "lab": ([None], [])},
    ),
    "generator and discriminator": (
        "sr/models/net_g_10.pth sr/models/net_d_10.pth sr/x4.yml",
        {"sr-net_g": ([10], ["sr/x4.yml"]), "sr-net_d": ([10], ["sr/x4.yml"])},
    ),
    "a config that names another run": (
        "vgg_1.pt vit_1.pt train_vit.yaml",
        {"vgg": ([1], []), "vit": ([1], ["train_vit.yaml"])},
    ),
    "saves in the middle of an epoch": (
        "checkpoint-epoch001-500.tar checkpoint-epoch001-end.tar data.yaml model.yaml",
        {"lab": ([1, 1], ["data.yaml", "model.yaml"])},
    ),
    "the best by several metrics": (
        "best_acc.pt best_loss.pt epoch_1.pt last.pt",
        {"lab": ([None, None, 1, None], [])},
    ),
    "lightning": (
        "lightning_logs/version_0/checkpoints/epoch=0-step=5.ckpt"
        " lightning_logs/version_0/hparams.yaml",
        {"lab-version_0": ([5], ["lightning_logs/version_0/hparams.yaml"])},
    ),
    "transformers": (
        "bert/model.safetensors bert/training_args.bin bert/checkpoint-500/model.safetensors"
        " bert/checkpoint-500/optimizer.pt",
        {"bert": ([None, 500], [])},
    ),
    "a folder for each step": (
        "gpt/step_10/ckpt.pt gpt/checkpoints/20/model.pt gpt/30/.metadata gpt/a.yaml gpt/b.yml",
        {"gpt": ([30, 20, 10], ["gpt/a.yaml", "gpt/b.yml"])},
    ),
    "numbered runs": (
        "sweep/0/best.pt sweep/1/best.pt model_2/epoch_1.pt",
        {"sweep-0": ([None], []), "sweep-1": ([None], []), "lab-model_2": ([1], [])},
    ),
    "names that differ only in what a run's name cannot hold": (
        "a@b/1.pt a#b/2.pt .git/3.pt",
        {"a_b": ([2], []), "a_b_1": ([1], [])},
    ),
}


@pytest.mark.parametrize(("files", "runs"), TREES.values(), ids=TREES)
def test_a_tree_is_sorted_into_runs(tmp_path, files, runs):
    root = tmp_path / "lab"
    for name in files.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "loop").symlink_to(root)
    assert {
        group.name: (
            [candidate.hints.position for candidate in group.candidates],
            [str(path.relative_to(root)) for path in group.configs],
        )
        for group in discover(root)
    } == runs
