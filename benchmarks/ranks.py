"""Training throughput and memory of two one-thread CPU ranks against one. Linux only.

    python benchmarks/ranks.py --config benchmarks/arxiv-parts.yaml --data.root DIR

The arguments go to `magna-scale fit`. Throughput is training nodes a second in the epochs after the first,
without validation. Memory is the peak of the proportional set size summed over the job's processes, which counts
a shared page once, and it includes an exact validation.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from pytorch_lightning import Callback, LightningModule, Trainer

EPOCHS, REPEATS = 4, 3
# A label, the ranks, and the cores that they and their sampling threads may use.
LAYOUTS = [("1 rank on 1 core", 1, 1), ("1 rank, sampling on a 2nd core", 1, 2), ("2 ranks on 2 cores", 2, 2)]


class Stopwatch(Callback):
    def __init__(self, file: str) -> None:
        self.file, self.rates = Path(file), []

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.is_last_batch and trainer.is_global_zero and trainer.current_epoch > 0:
            self.rates.append(len(trainer.train_dataloader.seeds) / (time.perf_counter() - self.start))
            self.file.write_text(json.dumps(self.rates))


def measure(ranks: int, cores: int) -> tuple[list[float], int]:
    with tempfile.TemporaryDirectory() as folder:
        rates = Path(folder, "rates.json")
        trainer = {
            "accelerator": "cpu",
            "devices": ranks,
            "max_epochs": EPOCHS,
            "check_val_every_n_epoch": EPOCHS,
            "enable_progress_bar": False,
            "default_root_dir": f"{folder}/run",
            "callbacks": [{"class_path": "ranks.Stopwatch", "init_args": {"file": str(rates)}}],
        }
        allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
        command = ["taskset", "-c", allowed, sys.executable, "-m", "magna_scale", "fit", *sys.argv[1:]]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
        job = psutil.Popen([*command, "--trainer", json.dumps(trainer)], env=environment, stdout=subprocess.DEVNULL)
        peak = 0
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(process.memory_full_info().pss for process in [job, *job.children()]))
            time.sleep(0.25)
        if job.returncode:
            sys.exit(job.returncode)
        return json.loads(rates.read_text()), peak


def main() -> None:
    subprocess.run([sys.executable, "-m", "magna_scale", "prepare", *sys.argv[1:]], check=True)
    rounds = [[measure(ranks, cores) for _, ranks, cores in LAYOUTS] for _ in range(REPEATS)]
    baseline = None
    for (label, _, _), runs in zip(LAYOUTS, zip(*rounds, strict=True), strict=True):
        rates = [rate for run_rates, _ in runs for rate in run_rates]
        median, memory = statistics.median(rates), statistics.median(peak for _, peak in runs)
        baseline = baseline or median
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{label:32}{median:9,.0f} nodes/s ({spread}), {median / baseline:.2f}×, {memory / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
