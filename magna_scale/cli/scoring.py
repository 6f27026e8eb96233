"""What the commands that read a checkpoint share: its network, its outputs, and where a result goes and came from."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from magna_scale.cli.config import Config
from magna_scale.errors import InputError
from magna_scale.formats.checkpoint import KEY, load_weights
from magna_scale.formats.overwriting import check_spares_records
from magna_scale.formats.results import check_destination, origin_file, write_scores
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.graph.extremes import not_finite
from magna_scale.inference.evaluation import Outputs, Request, evaluate
from magna_scale.inference.exact.budget import budget_of
from magna_scale.inference.provenance import check_split_is_new, checkpoint_warnings
from magna_scale.job.ranks import Ranks
from magna_scale.readers.ogb import DATASETS
from magna_scale.settings.roles import differences, is_fixed
from magna_scale.tasks.ogb_evaluator import official_score
from magna_scale.tasks.scores import joined, scores_of, tallies_of
from magna_scale.tasks.task import Tally

log = logging.getLogger(__name__)

T = TypeVar("T")
SPLITS = {"validate": "valid", "test": "test"}


class Scoring:
    """``file`` is the result's default name, and ``suffixes`` are its other formats."""

    def __init__(self, config: Config, file: str, *suffixes: str) -> None:
        if config.ckpt_path is None:
            raise InputError(f"{config.command} needs a checkpoint; add --ckpt_path RUN/checkpoints/best.ckpt.")
        self.config, self.ckpt_path, self.run = config, config.ckpt_path, RunDirectory.holding(config.ckpt_path)
        named = self._named_destination(Path(file), suffixes)
        self.trainer = None if config.command == "analyze" else config.build_trainer()
        self.network, self.graph, self.ranks = config.build_network(), config.data.graph, Ranks()
        self.destination = named or self._own_destination(Path(file))
        self._check_output(self._own_destination(Path(file)).name)
        self.split = SPLITS.get(config.command) or config.config.get("split")
        self.scored_graph = self.graph
        if self.split is not None:
            check_split_is_new(config.checkpoint, config.data, self.split)
            self.scored_graph = config.data.graph_for(self.split)
        if self.trainer is not None:
            from magna_scale.training.launch import launch_ranks

            if config.data.evaluation == "sampled":  # before the ranks connect, as it may take longer than they wait
                config.data.sampler.prepare(self.scored_graph.store)
            self.ranks = launch_ranks(self.trainer)
        self.ranks.run_on_rank_zero(lambda: check_destination(self.destination))
        load_weights(self.network, config.checkpoint)
        scoring = config.command != "predict"
        self.warnings = list(checkpoint_warnings(config.checkpoint, config.data, self.run, scoring))
        if Path(config.data.dataset).is_absolute():
            log.info("Data: %s", config.data.dataset)
        for warning in self.warnings if self.ranks.rank == 0 else []:
            log.warning("Warning: %s.", warning)

    def summaries(self, summarize: Callable[[Outputs], T], embeddings: bool = False) -> list[T]:
        """Run the network on the command's nodes. Each rank gets a summary of each of its batches."""
        config, data = self.config, self.config.data

        def exact(request: Request) -> Outputs:
            width, smoothing = self.graph.task.width, config.smoothing
            return evaluate(self.network, request, self.ranks, width=width, smoothing=smoothing, embeddings=embeddings)

        if self.trainer is None:
            nodes = data.split(self.split) if self.split else np.arange(self.graph.store.num_nodes)
            self.network.eval()
            return [summarize(exact(Request(self.scored_graph, nodes, data.chunk_size, budget_of(data))))]

        from magna_scale.training.scoring import ScoringClassifier

        model = ScoringClassifier(self.network, self.graph.encoding, exact, summarize, **config.model_arguments())
        quiet = {"verbose": False} if config.command in SPLITS else {}
        getattr(self.trainer, config.command)(model, datamodule=data, **quiet)
        return model.summaries

    def origin(self) -> dict[str, Any]:
        config, store = self.config, self.graph.store
        saved, now = config.checkpoint[KEY]["config"], config.checkpoint_settings()
        return {
            "dataset": store.name,
            "stand_in": store.stand_in,
            "fingerprint": store.fingerprint,
            **({"feature_file": store.feature_file} if store.feature_file else {}),
            "evaluation": config.data.evaluation,
            "correct_and_smooth": config.smoothing_settings(),
            "parameters": sum(parameter.numel() for parameter in self.network.parameters()),
            "checkpoint": str(self.ckpt_path.absolute()),
            "epoch": config.checkpoint["epoch"],
            "step": config.checkpoint["global_step"],
            "overrides": differences(saved, now, lambda key: is_fixed(key) and key.startswith(("model.", "data."))),
        }

    def _own_destination(self, default: Path) -> Path:
        """A result on another graph must not replace the run's own."""
        store = self.graph.store
        if self.config.checkpoint[KEY].get("fingerprint", store.fingerprint) != store.fingerprint:
            default = default.with_stem(f"{default.stem}-{store.name}-{store.fingerprint[:8]}")
        return self.run.path / default

    def _named_destination(self, default: Path, suffixes: tuple[str, ...]) -> Path | None:
        config, out = self.config, self.config.config["out"]
        if out is None:
            return None
        path = Path(out).expanduser()
        if path.is_dir() or out.endswith("/") or not path.suffix:
            path /= default
        if path.suffix.lower() not in (suffixes := (default.suffix, *suffixes)):
            raise InputError(
                f"--out is {out}, but {config.command} writes {' or '.join(suffixes)}; name such a file, or a folder."
            )
        return path

    def _check_output(self, usual_name: str) -> None:
        outputs = [self.destination]
        if self.destination.suffix.lower() == ".csv":
            outputs.append(origin_file(self.destination))
        for output in outputs:
            self.config.check_spares_inputs(output, "name another file in --out")
            check_spares_records(output, self.run, usual_name)


def score_split(config: Config, title: str) -> None:
    scoring = Scoring(config, f"{config.command}.json")
    graph, task = scoring.graph, scoring.graph.task

    def tally_on_cpu(outputs: Outputs) -> Tally:
        return joined(tallies_of(task, outputs.values, scoring.scored_graph.targets(outputs.nodes.cpu().numpy())))

    tallies = [tally for share in scoring.ranks.gather(scoring.summaries(tally_on_cpu)) for tally in share]

    def report() -> None:
        scores, origin = scores_of(tally := joined(tallies), task.metrics), scoring.origin()
        if not math.isfinite(scores["loss"]):
            raise not_finite(graph)
        if config.data.dataset in DATASETS:
            origin["ogb"] = official_score(graph.store.name, *task.official_inputs(tally))
        write_scores(scoring.destination, scores, origin)
        shown = [
            (name, each.title, f"{scores[name]:{each.layout}}") for name, each in task.metrics.items() if name in scores
        ]
        (first, headline, figure), *others = shown
        how = config.data.evaluation + ", after Correct & Smooth" * (config.smoothing is not None)
        log.info(f"{title} {headline} on {graph.store.title}: {figure} of {scores['nodes']:,} nodes, {how}.")
        if others and (graph.store.schema is not None or config.config.model.monitor != first or first != "accuracy"):
            log.info(f"{title} {', '.join(f'{name} {value}' for _, name, value in others)}.")
        log.info("Wrote %s", scoring.destination)

    scoring.ranks.run_on_rank_zero(report)
