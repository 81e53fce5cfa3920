"""Trainers that we did not write, with the one command that starts and resumes each of them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Upstream:
    repository: str
    commit: str
    files: tuple[str, ...]


@dataclass(frozen=True)
class Trainer:
    command: str
    """A script is one of scripts/, unless it is upstream's."""
    resume_args: str = ""
    checkpoints: str = "out"
    hook: bool = False
    restored: tuple[str, ...] = ()
    """Globs for what must be back when it resumes: its best model and its trackers' files."""
    has_step: bool = True
    metric: str | None = None
    progress: str = r"epoch (\d+) begins"
    """What it prints in each epoch. It saves once in each."""
    first_epoch: int = 0
    upstream: Upstream | None = None
    setup: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)


TRAINERS = {
    "nanogpt": Trainer(
        "python train.py --dataset=toy --device=cpu --compile=False --dtype=float32 --n_layer=1"
        " --n_head=2 --n_embd=32 --block_size=32 --batch_size=16 --gradient_accumulation_steps=1"
        " --eval_iters=1 --eval_interval=100 --max_iters=800",
        "--init_from=resume",
        metric="best_val_loss",
        setup=("python make_data.py",),
        progress=r"iter (\d*)01:",
        upstream=Upstream(
            "karpathy/nanoGPT",
            "3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
            ("train.py", "model.py", "configurator.py"),
        ),
    ),
    "timm": Trainer(
        "python train.py --data-dir data --val-split val --model test_resnet --num-classes 2"
        " --img-size 64 --batch-size 2 --epoch-repeats 2 --workers 1 --device cpu --epochs 8"
        " --amp --amp-dtype bfloat16 --checkpoint-hist 3 --log-interval 1000",
        "--resume {path}/last.pth.tar",
        checkpoints="output",
        restored=("train/*/model_best.pth.tar", "train/*/summary.csv", "train/*/args.yaml"),
        metric="eval_top1",
        setup=("python make_data.py",),
        progress=r"Train: (\d+) \[",
        upstream=Upstream(
            "huggingface/pytorch-image-models",
            "aa4b5850c1543fa488abf260f18390eda46cf85d",
            ("train.py",),
        ),
    ),
    "ultralytics": Trainer(
        "yolo detect train model=yolo11n.yaml data=data/boxes.yaml epochs=8 imgsz=64 batch=16"
        " workers=0 plots=False pretrained=False device=cpu",
        "resume=True model={path}/last.pt",
        checkpoints="runs",
        restored=("detect/train/weights/best.pt", "detect/train/results.csv"),
        metric="metrics/mAP50(B)",
        progress=r"(\d+)/8 +0G",
        first_epoch=1,
        setup=("python make_data.py", "yolo settings runs_dir=runs sync=False mlflow=False"),
    ),
    "trl": Trainer(
        "python train_trl.py",
        restored=("checkpoint-4/adapter_model.safetensors",),
        metric="eval_loss",
    ),
    "sentence-transformers": Trainer(
        "python train_sentence_transformers.py",
        restored=("checkpoint-4/model.safetensors", "checkpoint-4/1_Pooling/config.json"),
        metric="eval_loss",
    ),
    "lightning": Trainer(
        "python train_lightning_cli.py fit --trainer.max_epochs=8 --trainer.precision=bf16-mixed",
        "--ckpt_path {path}",
        checkpoints="lightning_logs",
        restored=("version_0/config.yaml",),
        metric="val/score",
    ),
    "lightning-hook": Trainer(
        "python train_lightning.py", checkpoints="lightning_logs", hook=True, metric="val/score"
    ),
    "hydra": Trainer(
        "python train_hydra.py",
        "ckpt_path={path}",
        checkpoints="outputs",
        restored=("*/*/checkpoints/epoch_001.ckpt", "*/*/.hydra/config.yaml"),
        metric="val/score",
    ),
    "ignite": Trainer(
        "python train_ignite.py", "{path}", restored=("best_model_2_accuracy=0.5000.pt",)
    ),
    "mmengine": Trainer(
        "python train_mmengine.py",
        restored=("best_accuracy_epoch_2.pth", "last_checkpoint", "*/vis_data/scalars.json"),
        environment={"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"},
    ),
    "speechbrain": Trainer("python train_speechbrain.py", checkpoints="results", has_step=False),
    "xgboost": Trainer("python train_xgboost.py", "{path}"),
    "optuna": Trainer("python train_optuna.py", has_step=False),
    "trackers": Trainer(
        "python train_trackers.py",
        restored=("best.pt", "mlruns/*/*/metrics/score"),
        metric="val/score",
        environment={"MLFLOW_ALLOW_FILE_STORE": "true"},
    ),
    "catboost": Trainer("python train_catboost.py", restored=("learn_error.tsv",), has_step=False),
    "skorch": Trainer("python train_skorch.py", restored=("best_params.pt",), has_step=False),
    "pykeen": Trainer("python train_pykeen.py"),
    "fastai": Trainer("python train_fastai.py", "{path}", metric="valid_loss"),
    "gensim": Trainer("python train_gensim.py", has_step=False),
}
