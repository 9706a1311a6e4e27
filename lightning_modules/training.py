"""Runs a recipe on whatever hardware there is, and picks it up again after a kill."""

import ctypes
import os
import platform
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.loggers import CSVLogger

from o3d_lepard.errors import DeviceError, InputError
from o3d_lepard.lightning_modules.data import LepardData, PointDSCData
from o3d_lepard.lightning_modules.deformable_module import DeformableModule
from o3d_lepard.lightning_modules.lepard_module import LepardModule
from o3d_lepard.lightning_modules.own_scans import OwnScans
from o3d_lepard.lightning_modules.paper_data import PaperData
from o3d_lepard.lightning_modules.pointdsc_module import PointDSCModule
from o3d_lepard.lightning_modules.published_modules import (
    PublishedLepardModule,
    PublishedModule,
    PublishedPointDSCModule,
)
from o3d_lepard.lightning_modules.recipe import Recipe
from o3d_lepard.lightning_modules.recipe_module import RecipeModule
from o3d_lepard.parallel import usable_cores

CHECKPOINT = "last.ckpt"
_MODULES: dict[str, type[RecipeModule]] = {
    "lepard": LepardModule,
    "deformable": DeformableModule,
    "pointdsc": PointDSCModule,
    "published-lepard": PublishedLepardModule,
    "published-pointdsc": PublishedPointDSCModule,
}
_DATA = {"lepard": LepardData, "deformable": LepardData, "pointdsc": PointDSCData}


class TimeLimit(Timer):
    """Ends a run after its recipe's minutes, and tells the module the time, which its rate follows."""

    def on_before_optimizer_step(self, trainer: lightning.Trainer, module: Any, *_: object) -> None:
        module.seconds = trainer.strategy.broadcast(self.time_elapsed())

    def on_train_batch_end(self, trainer: lightning.Trainer, *arguments: Any, **_: Any) -> None:
        # Stopping within a step would count pairs that the weights never learned from.
        module, *_outputs, batch_idx = arguments
        if module.ends_step(batch_idx):
            super().on_train_batch_end(trainer)


def starting_model(recipe: Recipe, start: Path | None) -> Path | None:
    return start or (None if recipe.is_published else _MODULES[recipe.method].shipped)


def load_checkpoint(path: Path) -> RecipeModule:
    return RecipeModule.from_checkpoint(path, _MODULES)


def train(
    recipe: Recipe,
    folder: Path,
    start: Path | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    processes: int | None = None,
    own: OwnScans | None = None,
) -> Path | None:
    """Trains the model `start`, by default the shipped one, or resumes the run in `folder`.

    A published recipe learns from the folder `recipe.data`, and the others from generated or `own` scans.
    Returns the final checkpoint in the first process, and None in the others.
    """
    if device == "cuda" and not torch.cuda.is_available():
        raise DeviceError("torch finds no CUDA device")
    on_gpu, cores = device != "cpu" and torch.cuda.is_available(), usable_cores()
    # One process per core is much faster than threads on tensors as small as a pair's.
    processes = processes or (torch.cuda.device_count() if on_gpu else _largest_divisor(recipe.batch, cores))
    if recipe.batch % processes:
        raise InputError(f"{processes} processes cannot share the recipe's batch of {recipe.batch} evenly")
    own_pairs = recipe.batch // processes
    # A GPU takes a step's pairs at once, padded; a CPU takes them one by one.
    batch_size, workers = (own_pairs, max(1, cores // processes - 1)) if on_gpu else (1, 0)
    if recipe.is_published:
        batch_size = own_pairs if recipe.method == "published-pointdsc" else batch_size  # for its batch norms
        data: lightning.LightningDataModule = PaperData(recipe, Path(recipe.data), batch_size, workers)
    else:
        data = _DATA[recipe.method](recipe, batch_size, workers, own)
    if not on_gpu:
        _tune_cpu(threads=max(1, cores // processes))

    checkpoint = folder / CHECKPOINT
    resuming = checkpoint.exists()
    module = load_checkpoint(checkpoint) if resuming else _MODULES[recipe.method].from_model(recipe, start)
    for name in ("method", "batch", "data", "architecture"):
        if (kept := getattr(module.recipe, name)) != getattr(recipe, name):
            raise InputError(f"the run in {folder} has the {name} {kept!r}; keep it, or use another folder")
    module.recipe = recipe
    accumulated = own_pairs // batch_size
    every = _steps(recipe.save_every, recipe)
    callbacks: list[lightning.Callback] = [
        ModelCheckpoint(folder, checkpoint.stem, every_n_train_steps=every, enable_version_counter=False)
    ]
    if recipe.minutes:
        callbacks.append(TimeLimit(timedelta(minutes=recipe.minutes), verbose=False))
    if isinstance(module, PublishedModule):
        measure, mode = module.best_by
        callbacks.append(ModelCheckpoint(folder, "best", measure, mode=mode, enable_version_counter=False))
        length: dict[str, Any] = {
            "max_epochs": recipe.epochs,
            "limit_train_batches": recipe.most_steps * accumulated,
        }
    else:
        length = {
            "precision": "bf16-mixed" if _has_fast_bfloat16(on_gpu) else "32-true",
            "max_steps": -1 if recipe.minutes else -(-recipe.pairs // recipe.batch),
            "gradient_clip_val": 2.0,
            "val_check_interval": _steps(recipe.validate_every, recipe) * accumulated,
            "limit_val_batches": 1.0 if recipe.validation_pairs else 0,
        }
    trainer = lightning.Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=processes,
        accumulate_grad_batches=accumulated,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        logger=CSVLogger(folder, "logs"),
        callbacks=callbacks,
        enable_model_summary=False,
        **length,
    )
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint if resuming else None, weights_only=True)
    trainer.save_checkpoint(checkpoint)
    if not trainer.is_global_zero:
        return None
    return best if (best := folder / "best.ckpt").exists() else checkpoint


def _steps(pairs: int, recipe: Recipe) -> int:
    return max(1, pairs // recipe.batch)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def _has_fast_bfloat16(on_gpu: bool) -> bool:
    if on_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _tune_cpu(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # softmax tails are full of them, and they are slow
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16384")  # a kernel for each padded shape
    # glibc hands each large tensor back to the system, and faulting it in again takes much of a step.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
