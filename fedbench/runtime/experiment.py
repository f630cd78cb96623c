"""An experiment: a job and its data, checked against each other before anything starts."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from pydantic_core import to_jsonable_python

import fedbench
from fedbench.data.federation import Federation
from fedbench.data.locate import incompleteness, open_dataset
from fedbench.data.settings import find_setting, settings
from fedbench.errors import InputError, listing
from fedbench.job import Job, Pairs, all_fields
from fedbench.models.architectures import build_model
from fedbench.models.fast.rewrite import accelerate
from fedbench.models.model import Model
from fedbench.runtime.console import Console
from fedbench.storage import run_folder
from fedbench.storage.checkpoints import Backbone
from fedbench.storage.run_folder import RunFolder
from fedbench.strategies.evaluation import EvaluationStrategy

#: Options that change no result, so a resumed run may give them anew. Data and backbones are
#: known by their digests, not by their paths; the device, once the workers have named theirs.
_INCIDENTAL = {
    *("runtime", "workers", "resume", "quiet", "ckpt_every", "device", "device_id"),
    *("algorithm", "dataset", "data_root", "output_root", "backbone_ckpt"),
}
#: The reference writes these constants, and scripts made for it may look for them.
_REFERENCE_CONSTANTS = {
    "client_drop_rate": 0.0,
    "train_slow_rate": 0.0,
    "send_slow_rate": 0.0,
    "time_threthold": 10000,
    "random_join_ratio": False,
    "save_eval_detail": True,
}


@dataclass(frozen=True)
class Experiment:
    """All that a server or a worker needs to build its half. It holds no weights and no samples."""

    job: Job
    setting: str
    federation: Federation
    backbone: Backbone | None

    @classmethod
    def load(cls, pairs: Pairs, console: Console) -> "Experiment":
        """Check the options, open or prepare the data, and fill in the setting's defaults."""
        asked = Job.of(pairs, console.warn).run
        name, federation = open_dataset(asked.dataset, asked.data_root, console.say)
        manifest = federation.manifest
        sizes = {
            "num_classes": manifest.num_classes,
            "num_clients": manifest.num_clients,
            "img_size": manifest.input_shape[-1] if manifest.input_shape else 0,
        }
        for key, found in sizes.items():
            if (given := getattr(asked, key)) not in (None, found):
                raise InputError(
                    f"--{key} {given} contradicts {federation.path}, which has {found}"
                )
        if manifest.global_counts is None and asked.global_test == "file":
            raise InputError(
                f"{federation.path} has no global_test.npz. With --global_test local each client's "
                "own test set stands in, which changes every metric but Local and L@25."
            )
        setting = settings().get(manifest.setting or "")
        job = Job.of([*(setting.defaults if setting else {}).items(), *pairs, *sizes.items()])
        backbone = None
        if job.run.backbone_ckpt is not None:
            expected = job.values() | {"data_digest": manifest.digest}
            backbone = Backbone.open(job.run.backbone_ckpt, expected)
        return cls(job, name, federation, backbone)

    @property
    def algorithm(self) -> str:
        """The method's name."""
        return self.job.run.algorithm.rpartition(":")[2]

    @property
    def folder(self) -> RunFolder:
        """Where the run writes."""
        source = [self.backbone.algorithm] if self.backbone else []
        name = "_".join([*source, self.algorithm, self.job.run.goal])
        return RunFolder(self.job.run.output_root, self.setting, self.job.strategy.seed, name)

    def model(self, *, with_backbone: bool = False) -> Model:
        """Build the initial model. Only the server reads the backbone's file."""
        manifest, job = self.federation.manifest, self.job
        model = build_model(
            job.run.model, manifest.input_shape, manifest.num_classes, job.strategy.seed
        )
        if with_backbone and self.backbone:
            self.backbone.load_into(model)
        return accelerate(model, manifest.input_shape) if job.run.fast_path else model

    def strategy(self, model: Model) -> EvaluationStrategy:
        """Build the method's strategy around `model`, inside the evaluation."""
        job = self.job
        job.client.shortest_batch(model)  # Refuse now what every client would refuse.
        method = job.method(model, self.federation.manifest.num_clients, **dict(job.strategy))
        return EvaluationStrategy(method, **dict(job.evaluation))

    def warnings(self, model: Model) -> list[str]:
        """Return what a user should know before trusting the results."""
        manifest, shortest = self.federation.manifest, self.job.client.shortest_batch(model)
        found = [text] if (text := incompleteness(manifest)) else []
        idle = [k for k, counts in enumerate(manifest.train_counts) if sum(counts) < shortest]
        if idle and not self.backbone:
            found.append(
                f"{len(idle)} clients have fewer than {shortest} training samples, so they take no "
                f"step and return the model unchanged, at their full weight: {listing(idle, 50)}"
            )
        return found

    def identity(self) -> dict[str, Any]:
        """Return the part of config.json on which the results depend."""
        values = {key: v for key, v in self.job.values().items() if key not in _INCIDENTAL}
        values["data_digest"] = self.federation.manifest.digest
        return values | ({"backbone_sha256": self.backbone.sha256} if self.backbone else {})

    def config(self, device: str, gpu: str) -> dict[str, Any]:
        """Return config.json: every method's flags, as the reference has it, then provenance."""
        job, backbone = self.job, self.backbone
        flags = {name: to_jsonable_python(f.default) for name, f in all_fields(job.method).items()}
        setting = find_setting(job.run.dataset)
        return {
            **flags,
            **job.values(),
            **_REFERENCE_CONSTANTS,
            **self.identity(),
            "dataset": (setting and setting.reference_name) or job.run.dataset,
            "global_rounds": job.strategy.rounds - 1,
            "device": device,
            "backbone_source": backbone and backbone.algorithm,
            **({"backbone_goal": backbone.goal} if backbone else {}),
            "run_dir": str(self.folder.path),
            "format_version": run_folder.FORMAT_VERSION,
            "predictor": job.method.client.predicts_with,
            "data_path": str(self.federation.path),
            "data_partition": self.federation.manifest.partition,
            "data_warning": incompleteness(self.federation.manifest),
            **environment(gpu),
        }


def environment(gpu: str) -> dict[str, str]:
    """Return what else the last bits of a result depend on."""
    return {
        "fedbench_version": fedbench.__version__,
        "python_version": platform.python_version(),
        **{f"{name}_version": version(name) for name in ("torch", "torchvision", "numpy", "flwr")},
        "device_name": gpu or f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
    }
