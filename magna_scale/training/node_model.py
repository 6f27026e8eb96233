"""The LightningModule: any kind of target for each node, with any network."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from magna_scale.errors import InputError, check_choice, check_count, check_fraction
from magna_scale.formats import checkpoint as checkpoints
from magna_scale.graph.encoding import CHOICES, Encoding
from magna_scale.graph.seen import SeenNodes, check_unseen, seen_nodes
from magna_scale.inference.evaluation import Outputs, Request, at_least_float32, evaluate
from magna_scale.inference.exact.in_memory import is_plain_magna
from magna_scale.job.ranks import Ranks
from magna_scale.nn.conv import given
from magna_scale.nn.networks import build_network, is_ours, takes_edge_features, uncompiled
from magna_scale.ops.native.jit import opaque
from magna_scale.sampling.loader import BatchLoader
from magna_scale.settings.plain import describe, plain
from magna_scale.tasks.multiclass import ClassWeights, Multiclass, check_class_weights
from magna_scale.tasks.scores import METRICS, joined, scores_of, tallies_of
from magna_scale.tasks.task import Scores, Tally, Task
from magna_scale.training.checks import check_batch, check_loaders, check_logits, check_same_graph, check_validation
from magna_scale.training.datamodule import GraphDataModule
from magna_scale.training.epoch_loss import EpochLoss, all_reduce_sum
from magna_scale.training.lightning_internals import is_handing_back, trainer_checkpoint
from magna_scale.training.loaders import ExactBatch
from magna_scale.training.scheduler_steps import scheduler_config, step_after_validation

DEFAULT_LR = 0.01


class NodeModel(LightningModule):
    """Trains a network on each batch's targets, for the task of its GraphDataModule.

    Args:
        network: A module with forward(x, edge_index) that returns a row of outputs for each node.
        optimizer: Makes the optimiser from the parameters. The default is AdamW at 0.01.
        lr_scheduler: Makes the scheduler from the optimiser. The default is a constant rate.
        label_smoothing: The share of each training label that is spread evenly over all classes.
        consistency_weight: The weight of a loss on the nodes that are not targets: several passes, with different
            dropout, must agree with their sharpened mean. Above 0, a step takes over twice as long.
        consistency_temperature: Sharpens that mean, more so the nearer to 0; 1 leaves it as it is.
        consistency_passes: The number of those passes. Each takes the time and memory of a plain step.
        consistency_warmup: The number of steps over which that loss's weight rises from 0.
        class_weights: balanced gives every class the same share of the training loss. Or a weight for some classes,
            by name, such as {spam: 5}; the others have 1.
        monitor: The validation score that chooses best.ckpt and stops early: accuracy, macro_f1 or roc_auc; for
            several labels roc_auc, average_precision or micro_f1; for numbers r2, rmse or mae. Where a task has no
            accuracy, that stands for its first.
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
        consistency_passes: int = 2,
        consistency_warmup: int = 0,
        class_weights: ClassWeights = None,
        monitor: str = "accuracy",
    ) -> None:
        super().__init__()
        check_fraction("model.label_smoothing", label_smoothing)
        if not 0 <= consistency_weight < math.inf:
            raise InputError(f"model.consistency_weight is {consistency_weight}; set it to 0 or more.")
        if not 0 < consistency_temperature <= 1:
            raise InputError(f"model.consistency_temperature is {consistency_temperature}; set it above 0, up to 1.")
        check_count("model.consistency_passes", consistency_passes, minimum=2)
        check_count("model.consistency_warmup", consistency_warmup, minimum=0)
        check_class_weights(class_weights)
        check_choice("model.monitor", monitor, METRICS)
        self.label_smoothing, self.class_weights, self.monitor = label_smoothing, class_weights, monitor
        self.consistency_weight, self.consistency_temperature = consistency_weight, consistency_temperature
        self.consistency_passes, self.consistency_warmup = consistency_passes, consistency_warmup
        self.network = network
        self.make_optimizer = optimizer or partial(torch.optim.AdamW, lr=DEFAULT_LR)
        self.make_scheduler = lr_scheduler
        self._encoding: Encoding | None = None  # of the training graph, which a GraphDataModule then follows
        self._seen: list[SeenNodes] = []  # of each graph that these weights were trained on
        self._seen_by: list[float] = []  # the first of those weights
        self._random_states: list[Tensor] = []  # the caller's, on the CPU and the GPUs, while the steps seed torch
        self.scores: Scores = {}  # of the latest validation or test
        self._tallies: list[Tally] = []
        self._weights: Tensor | None = None
        self._epoch_loss = EpochLoss()
        self._step_loss: tuple[Tensor, Tensor] | None = None

    def forward(
        self, x: Tensor, edge_index: Any, edge_type: Tensor | None = None, edge_attr: Tensor | None = None
    ) -> Tensor:
        return self.network(x, edge_index, **given(edge_type=edge_type, edge_attr=edge_attr))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        check_batch(batch)
        if "seed" in batch:  # dropout then depends on the batch alone, so no random state needs saving
            on_gpu = self.device.type == "cuda"
            (torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed)(batch.seed)
        # Nothing here reads a value back, which on a GPU would mean waiting for it. Ranks exchange their counts
        # before the forward pass, where they are level anyway.
        targets, labels = batch.batch_size, batch.y[: batch.batch_size]
        rows = len(batch.x) if self.consistency_weight and not batch.get("padding") else targets
        task = self._task()
        counts = [task.known(labels).sum(), torch.full((), rows - targets, device=self.device)]
        labelled, unlabelled = all_reduce_sum(torch.stack(counts).float(), self.trainer)
        passes = [self._logits(batch, rows) for _ in range(self.consistency_passes if self.consistency_weight else 1)]
        losses = [task.loss(logits[:targets], labels, self.label_smoothing, self._weights) for logits in passes]
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        self._step_loss = loss.detach().float(), counts[0].float()
        # DDP averages the ranks' gradients. This makes that the gradient of the means over all their nodes.
        loss = loss * (self.trainer.world_size / labelled.clamp(min=1))
        if self.consistency_weight:
            risen = min((self.global_step + 1) / max(self.consistency_warmup, 1), 1)
            weight = risen * self.consistency_weight * self.trainer.world_size / unlabelled.clamp(min=1)
            loss = loss + weight * task.disagreement([each[targets:] for each in passes], self.consistency_temperature)
        return loss

    def on_fit_start(self) -> None:
        self._step_loss = self._weights = None
        if self.trainer.ckpt_path is None:  # it may be that of another Trainer's epoch
            self._epoch_loss = EpochLoss()
            if self._seen and self._seen_by != _first_weights(self.state_dict()):  # they have been reset
                self._seen = []
        if (data := self._data()) is None:
            if self.class_weights is not None:
                raise InputError("class_weights takes the classes from a GraphDataModule; train with one.")
            self._encoding = None
            return
        graph = data.graph
        if self.trainer.ckpt_path is not None and self.trainer.is_global_zero:
            check_same_graph(graph, self._encoding)
        self._encoding, self.monitor = graph.encoding, graph.task.own_monitor(self.monitor)
        if all(seen["fingerprint"] != graph.store.fingerprint for seen in self._seen):
            self._seen.append(seen_nodes(graph.store))
        if self.class_weights is not None:
            weights = graph.task.loss_weights(self.class_weights, data.training_labels())
            self._weights = weights.to(self.device, torch.float64 if self.dtype == torch.float64 else torch.float32)
        if self.trainer.limit_val_batches:
            check_validation(uncompiled(self.network), data, self.monitor, self.trainer.world_size)

    def on_train_start(self) -> None:
        if self._encoding is None and isinstance(loader := self.trainer.train_dataloader, BatchLoader):
            self._encoding = loader.graph.encoding
        self._random_states = [torch.get_rng_state()]
        if self.device.type == "cuda":
            self._random_states += torch.cuda.get_rng_state_all()

    def on_train_end(self) -> None:
        self._seen_by = _first_weights(self.state_dict())
        if self._random_states:  # a subclass may have its own on_train_start
            torch.set_rng_state(self._random_states[0])
        if len(self._random_states) > 1:
            torch.cuda.set_rng_state_all(self._random_states[1:])

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._epoch_loss.epoch != self.current_epoch:
            self._epoch_loss = EpochLoss(self.current_epoch)
        if self._step_loss is not None:  # a subclass may have its own training_step
            self._epoch_loss.add(*self._step_loss)

    def on_train_epoch_end(self) -> None:
        total, count = self._epoch_loss.totals(self.trainer)
        self._log_agreed("train_loss", total / max(count, 1), prog_bar=True)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._check_unseen("valid")
        self._begin_evaluation(None if self.trainer.state.fn == "fit" else self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._check_unseen("test")
        self._begin_evaluation(self.trainer.test_dataloaders)

    def on_predict_start(self) -> None:
        self._begin_evaluation(self.trainer.predict_dataloaders)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        outputs, targets = self._outputs(batch)
        self._tallies += tallies_of(self._task(outputs.values.size(1)), outputs.values, targets)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        return self._predicted(self._outputs(batch)[0])

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_validation_end(self) -> None:
        step_after_validation(self.trainer)

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters())
        if self.make_scheduler is None:
            return optimizer
        monitor = self.monitor if (data := self._data()) is None else data.graph.task.own_monitor(self.monitor)
        config = scheduler_config(self.make_scheduler, optimizer, self.trainer, monitor)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = checkpoint.setdefault(checkpoints.KEY, {})
        entry["format_version"] = checkpoints.FORMAT_VERSION
        entry["epoch_loss"] = [self._epoch_loss.epoch, *self._epoch_loss.totals(self.trainer)]
        config = entry.setdefault("config", {})
        entry["encoding"] = None if self._encoding is None else self._encoding.as_dict()
        entry["seen"] = self._seen
        checkpoint["state_dict"] = checkpoints.named_like(checkpoint["state_dict"])
        if is_ours(network := uncompiled(self.network)) and hasattr(network, "init_args"):
            options = plain({name: getattr(self, name) for name in model_options()})
            described = describe(network, network.init_args)  # type: ignore[arg-type]
            config.setdefault("model", {"network": described, **options})
        if (data := self._data()) is not None:
            choices = {name: getattr(self._encoding or data.graph.encoding, name) for name in CHOICES}
            config.setdefault("data", data.settings() | choices)
            entry["fingerprint"] = data.graph.store.fingerprint
        for name in ("optimizer_states", "lr_schedulers"):
            if name in checkpoint:
                checkpoint[name] = plain(checkpoint[name])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        path = trainer_checkpoint(self)
        if path is not None and path.is_file():
            checkpoints.check_undamaged(path)
        checkpoints.bring_up_to_date(checkpoint)
        entry = checkpoint[checkpoints.KEY]
        self._epoch_loss = EpochLoss(*entry["epoch_loss"])
        self._encoding = checkpoints.read_encoding(checkpoint)
        self._seen = list(entry["seen"] or [])
        self._seen_by = _first_weights(checkpoint["state_dict"])
        checkpoint["state_dict"] = checkpoints.named_like(checkpoint["state_dict"], self.state_dict())
        if self.strict_loading:
            checkpoints.check_weights(checkpoint["state_dict"], self.state_dict())

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning. The network and the loss come from the checkpoint, unless ``network`` is given."""
        if "network" not in kwargs:
            saved = checkpoints.read_checkpoint(Path(checkpoint_path))[checkpoints.KEY]["config"].get("model", {})
            options = {name: each.default for name, each in model_options().items()}
            changed = {name: saved[name] for name, default in options.items() if saved.get(name, default) != default}
            kwargs = {**changed, **kwargs, "network": build_network(saved.get("network"))}
        elif isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_file():
            checkpoints.check_undamaged(Path(checkpoint_path))
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Of all that spawned ranks have learnt, Lightning hands only this to their parent."""
        weights = super().state_dict(*args, **kwargs)
        if self._encoding is not None and is_handing_back(self) and hasattr(weights, "_metadata"):
            weights._metadata[checkpoints.KEY] = {"encoding": self._encoding.as_dict(), "seen": self._seen}
        return weights

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Weights fit whether or not they, or this network, went through torch.compile."""
        if (learnt := getattr(state_dict, "_metadata", {}).get(checkpoints.KEY)) is not None:
            self._encoding = Encoding(**learnt["encoding"])
            self._seen = learnt["seen"]
            self._seen_by = _first_weights(state_dict)
        return super().load_state_dict(checkpoints.named_like(state_dict, self.state_dict()), *args, **kwargs)

    def _data(self) -> GraphDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, GraphDataModule) else None

    @opaque
    def _known_task(self) -> Task | None:
        """None where the training graph is not known. Each of the network's outputs then counts."""
        if self._encoding is None or not self._encoding.task.width:
            return None
        return self._encoding.task if (data := self._data()) is None else data.graph.task

    def _task(self, width: int = 0) -> Task:
        return self._known_task() or Multiclass(range(width))

    def _predicted(self, outputs: Outputs) -> dict[str, Tensor]:
        task = self._task()
        key = "probabilities" if task.has_probabilities else "prediction"
        return {"node_id": outputs.nodes, key: task.estimates(outputs.values)}

    def _num_outputs(self) -> int | None:
        return None if (task := self._known_task()) is None else task.width

    def _check_unseen(self, split: str) -> None:
        data = self._data()
        for seen in self._seen:
            if data is not None:
                check_unseen(seen, data.graph, split)

    def _begin_evaluation(self, loaders: Any) -> None:
        self._tallies = []
        if self._data() is None:
            check_loaders(loaders, self._encoding)

    def _logits(self, batch: Any, rows: int) -> Tensor:
        x, edge_type = batch.x.to(next(self.parameters()).dtype), batch.get("edge_type")
        extras = {"edge_attr": batch.edge_attr} if "edge_attr" in batch and takes_edge_features(self.network) else {}
        unchanged = type(self).forward is NodeModel.forward
        if unchanged and "x_sparse" in batch and _takes_sparse(self.network, x):
            x = batch.x_sparse
        elif x.is_sparse_csr and not is_ours(uncompiled(self.network)) and self._data() is not None:
            x = x.to_dense()
        if unchanged and is_plain_magna(self.network):
            edges = batch.get("adjacency") or batch.edge_index
            return at_least_float32(self.network(x, edges, edge_type, num_targets=rows, **extras))
        logits = self(x, batch.edge_index, edge_type, **extras)
        check_logits(logits, rows, self._num_outputs())
        return at_least_float32(logits[:rows])

    def _outputs(self, batch: Any) -> tuple[Outputs, Tensor]:
        """For the nodes that this rank scores, with their targets."""
        if isinstance(batch, ExactBatch):
            return self._exact_outputs(batch.request)
        check_batch(batch)
        rows = batch.batch_size
        return Outputs(batch.n_id[:rows], self._logits(batch, rows)[:, : self._num_outputs()]), batch.y[:rows]

    @opaque
    def _exact_outputs(self, request: Request) -> tuple[Outputs, Tensor]:
        """Between its pieces of work, all ranks call their callbacks' ``on_exact_evaluation_step``."""
        trainer: Any = self.trainer

        def poll() -> None:
            for callback in trainer.callbacks:
                if hasattr(callback, "on_exact_evaluation_step"):
                    callback.on_exact_evaluation_step(trainer, self)

        ranks = Ranks(trainer.global_rank, trainer.world_size)
        outputs = evaluate(uncompiled(self.network), request, ranks, poll=poll, width=self._num_outputs())
        return outputs, request.graph.targets(outputs.nodes.numpy())

    def _report(self, stage: str) -> None:
        tallies, self._tallies = [joined(self._tallies)], []
        if self.trainer.world_size > 1:
            ours, tallies = tallies[0], tallies * self.trainer.world_size
            dist.all_gather_object(tallies, ours)
        metrics = self._task().metrics
        self.scores = scores_of(joined(tallies), metrics)
        if self.monitor not in self.scores and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            raise InputError(
                f"{METRICS[self.monitor].title} is not defined on the nodes that were validated; "
                "raise trainer.limit_val_batches."
            )
        for name in ("loss", *metrics):
            if name in self.scores:
                self._log_agreed(f"{stage}_{name}", self.scores[name], prog_bar=name == self.monitor)

    def _log_agreed(self, name: str, value: float, prog_bar: bool = False) -> None:
        """Log a value that all ranks already share. With both switches on, Lightning neither exchanges nor warns."""
        self.log(name, value, prog_bar=prog_bar, sync_dist=True, rank_zero_only=True, reduce_fx="max", batch_size=1)


def model_options() -> dict[str, inspect.Parameter]:
    """The arguments of NodeModel that are keys under ``model``."""
    parameters = inspect.signature(NodeModel).parameters
    return {name: each for name, each in parameters.items() if name not in ("network", "optimizer", "lr_scheduler")}


def _first_weights(state: Mapping[str, Any]) -> list[float]:
    matrices = (each for each in state.values() if isinstance(each, Tensor) and not is_lazy(each) and each.dim() > 1)
    return next(matrices, torch.empty(0)).flatten()[:8].tolist()


def _takes_sparse(network: nn.Module, x: Tensor) -> bool:
    """Only this package's own networks do, and only in full precision."""
    return is_ours(network) and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
