"""The LightningModule: node classification with any network."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from magna_scale.cli.keys import METRICS, MODEL_KEYS
from magna_scale.errors import InputError, check_choice, check_fraction
from magna_scale.inference.exact import exact_logits, is_plain_magna
from magna_scale.nn.model import MAGNA
from magna_scale.runs import checkpoint as checkpoints
from magna_scale.sampling.batch import NO_LABEL
from magna_scale.tasks.multiclass import Scores
from magna_scale.training.checks import check_batch, check_logits, check_validation
from magna_scale.training.datamodule import GraphDataModule, WholeGraph
from magna_scale.training.epoch_loss import EpochLoss, all_reduce_sum
from magna_scale.training.losses import ClassWeights, check_weights, cross_entropy, disagreement, weight_vector
from magna_scale.training.refining import Refining
from magna_scale.training.schedule import WarmupCosineLR, run_length, spans_the_run

DEFAULT_LR = 0.01


class NodeClassifier(LightningModule):
    """Trains a network to classify nodes, with cross-entropy on each batch's targets.

    Args:
        network: A module with forward(x, edge_index) that returns a row of logits for each node.
        optimizer: Makes the optimiser from the parameters. The default is AdamW at 0.01.
        lr_scheduler: Makes the scheduler from the optimiser. The default is a constant rate.
        label_smoothing: The share of each training label that is spread evenly over all classes.
        consistency_weight: The weight of a loss on the nodes that are not targets: two passes, with different
            dropout, must agree with their sharpened mean. Above 0, a step takes over twice as long.
        consistency_temperature: Sharpens that mean, more so the nearer to 0; 1 leaves it as it is.
        class_weights: balanced gives every class the same share of the training loss. Or a weight for some classes,
            by name, such as {spam: 5}; the others have 1.
        monitor: The validation score that chooses best.ckpt and stops early: accuracy, macro_f1 or roc_auc.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        lr_scheduler: Callable[..., Any] | None = None,
        label_smoothing: float = 0.0,
        consistency_weight: float = 0.0,
        consistency_temperature: float = 0.5,
        class_weights: ClassWeights = None,
        monitor: str = "accuracy",
    ) -> None:
        super().__init__()
        check_fraction("model.label_smoothing", label_smoothing)
        if not 0 <= consistency_weight < math.inf:
            raise InputError(f"model.consistency_weight is {consistency_weight}; set it to 0 or more.")
        if not 0 < consistency_temperature <= 1:
            raise InputError(f"model.consistency_temperature is {consistency_temperature}; set it above 0, up to 1.")
        check_weights(class_weights)
        check_choice("model.monitor", monitor, METRICS)
        self.label_smoothing, self.class_weights, self.monitor = label_smoothing, class_weights, monitor
        self.consistency_weight, self.consistency_temperature = consistency_weight, consistency_temperature
        self.network = network
        self.make_optimizer = optimizer or partial(torch.optim.AdamW, lr=DEFAULT_LR)
        self.make_scheduler = lr_scheduler
        self.metric = Scores()
        self.scores: dict[str, float] = {}  # of the latest validation or test
        self.poll: Callable[[], None] | None = None  # called by all ranks during exact evaluation
        self.refine: Refining | None = None
        self.answers: list[Tensor] | None = None  # if a list, each scored batch adds its predicted and true classes
        self.embeddings: list[tuple[Tensor, Tensor]] | None = None  # if a list, exact evaluation adds nodes and theirs
        self._trained_on: dict[str, Any] = {}  # the data module's state
        self._weights: Tensor | None = None
        self._epoch_loss = EpochLoss()
        self._step_loss: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        return self.network(x, edge_index, **({} if edge_type is None else {"edge_type": edge_type}))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        check_batch(batch)
        if "seed" in batch:  # dropout then depends on the batch alone, so no random state needs saving
            on_gpu = self.device.type == "cuda"
            (torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed)(batch.seed)
        # Nothing here reads a value back, which on a GPU would mean waiting for it. Ranks exchange their counts
        # before the forward pass, where they are level anyway.
        targets, labels = batch.batch_size, batch.y[: batch.batch_size]
        rows = len(batch.x) if self.consistency_weight and not batch.get("padding") else targets
        counts = [(labels != NO_LABEL).sum(), torch.full((), rows - targets, device=self.device)]
        labelled, unlabelled = all_reduce_sum(torch.stack(counts).float(), self.trainer)
        passes = [self._logits(batch, rows) for _ in range(2 if self.consistency_weight else 1)]
        loss = cross_entropy(passes, labels, self.label_smoothing, self._weights)
        self._step_loss = loss.detach().float(), counts[0].float()
        # DDP averages the ranks' gradients. This makes that the gradient of the means over all their nodes.
        loss = loss * (self.trainer.world_size / labelled.clamp(min=1))
        if self.consistency_weight:
            weight = self.consistency_weight * self.trainer.world_size / unlabelled.clamp(min=1)
            loss = loss + weight * disagreement([logits[targets:] for logits in passes], self.consistency_temperature)
        return loss

    def setup(self, stage: str) -> None:
        """Other tables are numbered and scaled as those of training were, with or without a ``ckpt_path``."""
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, GraphDataModule) and self._trained_on.get("schema"):
            data.load_state_dict({**self._trained_on, "seed": data.seed})

    def on_fit_start(self) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, GraphDataModule):
            if self.class_weights is not None:
                raise InputError("class_weights takes the classes from a GraphDataModule; train with one.")
            return
        store, self._trained_on = data.graph.store, data.state_dict()
        if self.class_weights is not None:
            weights = weight_vector(self.class_weights, store.classes, store.labels[data.split("train")])
            self._weights = weights.to(self.device, torch.float64 if self.dtype == torch.float64 else torch.float32)
        if self.trainer.limit_val_batches:
            check_validation(self.network, data, self.monitor, self.trainer.world_size)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._epoch_loss.epoch != self.current_epoch:
            self._epoch_loss = EpochLoss(self.current_epoch)
        if self._step_loss is not None:  # a subclass may have its own training_step
            self._epoch_loss.add(*self._step_loss)

    def on_train_epoch_end(self) -> None:
        total, count = self._epoch_loss.totals(self.trainer)
        self._log_agreed("train_loss", total / max(count, 1), prog_bar=True)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        _, logits, labels = self._evaluate(batch)
        self.metric.update(logits, labels)
        if self.answers is not None:
            self.answers.append(torch.stack([logits.argmax(1), labels]).cpu())

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        nodes, logits, _ = self._evaluate(batch)
        return {"node_id": nodes, "probabilities": logits.softmax(1)}

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters())
        if self.make_scheduler is None:
            return optimizer
        length = {}
        if spans_the_run(self.make_scheduler):
            length["total_steps"] = run_length(self.trainer.estimated_stepping_batches)
        scheduler = self.make_scheduler(optimizer, **length)
        each_step = bool(length) or isinstance(scheduler, WarmupCosineLR | OneCycleLR | CyclicLR)
        config = {"scheduler": scheduler, "interval": "step" if each_step else "epoch"}
        if isinstance(scheduler, ReduceLROnPlateau):
            config["monitor"] = getattr(
                scheduler, "monitor", f"val_{self.monitor}" if scheduler.mode == "max" else "val_loss"
            )
            config["frequency"] = self.trainer.check_val_every_n_epoch or 1
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = checkpoint.setdefault(checkpoints.KEY, {})
        entry["format_version"] = checkpoints.FORMAT_VERSION
        entry["epoch_loss"] = [self._epoch_loss.epoch, *self._epoch_loss.totals(self.trainer)]
        config = entry.setdefault("config", {})
        if type(self.network) is MAGNA:
            losses = checkpoints.plain({name: getattr(self, name) for name in MODEL_KEYS})
            config.setdefault(
                "model", {"network": checkpoints.describe(self.network, self.network.init_args), **losses}
            )
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, GraphDataModule):
            config.setdefault("data", checkpoints.plain(data.settings()))
            entry["fingerprint"] = data.graph.store.fingerprint
        for name in ("optimizer_states", "lr_schedulers"):
            if name in checkpoint:
                checkpoint[name] = checkpoints.plain(checkpoint[name])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._epoch_loss = EpochLoss(*checkpoints.our_entry(checkpoint)["epoch_loss"])
        self._trained_on = checkpoint.get("GraphDataModule", {})
        if self.strict_loading:
            checkpoints.check_weights(checkpoint["state_dict"], self.state_dict())

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning. The network and the loss come from the checkpoint, unless ``network`` is given."""
        if "network" not in kwargs:
            saved = checkpoints.read_checkpoint(Path(checkpoint_path))[checkpoints.KEY]["config"].get("model", {})
            changed = {name: saved[name] for name, default in MODEL_KEYS.items() if saved.get(name, default) != default}
            kwargs = {**changed, **kwargs, "network": checkpoints.build_network(saved.get("network"))}
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def _logits(self, batch: Any, rows: int) -> Tensor:
        x, edge_type = batch.x.to(next(self.parameters()).dtype), batch.get("edge_type")
        unchanged = type(self).forward is NodeClassifier.forward
        if unchanged and "x_sparse" in batch and _takes_sparse(self.network, x):
            x = batch.x_sparse
        if unchanged and is_plain_magna(self.network):
            edges = batch.get("adjacency") or batch.edge_index
            return _at_least_float32(self.network(x, edges, edge_type, num_targets=rows))
        logits = self(x, batch.edge_index, edge_type)
        check_logits(logits, rows, self._num_classes())
        return _at_least_float32(logits[:rows])

    def _num_classes(self) -> int | None:
        data = getattr(self._trainer, "datamodule", None)
        return data.num_classes if isinstance(data, GraphDataModule) else None

    def _evaluate(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The ids, logits and labels of the nodes that this rank scores."""
        if not isinstance(batch, WholeGraph):
            check_batch(batch)
            rows = batch.batch_size
            return batch.n_id[:rows], self._logits(batch, rows)[:, : self._num_classes()], batch.y[:rows]

        def infer(nodes: np.ndarray) -> tuple[np.ndarray, Tensor]:
            nodes, rows = exact_logits(
                self.network,
                batch.graph,
                nodes,
                batch.chunk_size,
                budget=batch.budget,
                rank=self.global_rank,
                world_size=self.trainer.world_size,
                poll=self.poll or (lambda: None),
                embed=self.embeddings is not None,
            )
            classes = batch.graph.store.num_classes
            if self.embeddings is not None:
                self.embeddings.append((torch.tensor(nodes), rows[:, classes:].float().cpu()))
            return nodes, rows[:, :classes]

        nodes, logits = infer(batch.nodes) if self.refine is None else self.refine(batch, infer)
        labels = torch.from_numpy(batch.graph.store.labels[nodes]).to(logits.device)
        return torch.tensor(nodes), _at_least_float32(logits), labels

    def _report(self, stage: str) -> None:
        self.scores = self.metric.compute()
        self.metric.reset()
        if self.monitor not in self.scores and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            raise InputError("ROC-AUC needs both of two classes in validation; raise trainer.limit_val_batches.")
        for name in ("loss", *METRICS):
            if name in self.scores:
                self._log_agreed(f"{stage}_{name}", self.scores[name], prog_bar=name == self.monitor)

    def _log_agreed(self, name: str, value: float, prog_bar: bool = False) -> None:
        """Log a value that all ranks already share. With both switches on, Lightning neither exchanges nor warns."""
        self.log(name, value, prog_bar=prog_bar, sync_dist=True, rank_zero_only=True, reduce_fx="max", batch_size=1)


def _takes_sparse(network: nn.Module, x: Tensor) -> bool:
    """Only this package's own networks do, and only in full precision."""
    ours = type(network).__module__.startswith("magna_scale.")
    return ours and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
