"""An experiment: a job and its data, checked against each other before anything starts."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch
from pydantic_core import to_jsonable_python

import fedbench
from fedbench.data.federation import Federation
from fedbench.data.holdout import HoldoutFederation
from fedbench.data.locate import incompleteness, open_dataset
from fedbench.data.settings import find_setting, settings
from fedbench.errors import InputError, suggestion
from fedbench.job import Job, Pairs, all_fields
from fedbench.models.architectures import build_model, default_name
from fedbench.models.fast import native
from fedbench.models.fast.rewrite import accelerate
from fedbench.models.model import Model
from fedbench.references import short_name
from fedbench.registry import builtin_methods
from fedbench.runtime.checks import (
    check_data,
    check_method,
    check_replay,
    idle_clients,
    idle_options,
    tiny_batches,
    unknown_range,
)
from fedbench.runtime.console import Console
from fedbench.runtime.notices import EAGER
from fedbench.storage import run_folder
from fedbench.storage.backbone import Backbone
from fedbench.storage.pretrained import Pretrained
from fedbench.storage.run_folder import RunFolder, run_name
from fedbench.strategies.evaluation import EvaluationStrategy
from fedbench.strategies.head import HeadOptions

#: Options that change no result, so a resumed run may give them anew. Data and backbones are
#: known by their digests, not by their paths; the device, once the workers have named theirs.
_INCIDENTAL = {
    *("runtime", "workers", "resume", "quiet", "ckpt_every", "device", "device_id"),
    *("algorithm", "dataset", "data_root", "output_root", "backbone_ckpt", "backbone"),
    *("preset", "save_predictors", "pretrained", "ray_address", "track"),
    *("min_replies", "node_timeout", "replay", "lanes"),
}


@dataclass(frozen=True)
class Experiment:
    """All that a server or a worker needs to build its half. It holds no weights and no samples."""

    job: Job
    setting: str
    federation: Federation
    pretrained: Pretrained | None = None
    backbone: Backbone | None = None

    @classmethod
    def load(
        cls, pairs: Pairs, console: Console, data: tuple[str, Federation] | None = None
    ) -> "Experiment":
        """Check the options, open or prepare the data, and fill in the setting's defaults."""
        asked = Job.of(pairs, console.warn).run
        name, federation = data or open_dataset(asked.dataset, asked.data_root, console.say)
        if asked.holdout:
            federation = HoldoutFederation.of(federation, asked.holdout)
        manifest = federation.manifest
        sizes = {key: getattr(manifest, key) for key in ("num_classes", "num_clients", "img_size")}
        for key, found in sizes.items():
            if (given := getattr(asked, key)) not in (None, found):
                has = found or "no images"
                raise InputError(f"--{key} {given} contradicts {federation.path}, which has {has}")
        setting = settings().get(manifest.setting or "")
        model = Job.of(pairs, setting=setting).run.model or default_name(manifest.input_shape)
        # A target's samples are for it alone.
        if manifest.target is not None and asked.global_test == "pooled":
            raise InputError("--global_test pooled would hand the target's samples to the sources")
        roles = [("global_test", "local")] * (manifest.target is not None)
        job = Job.of([*pairs, *sizes.items(), ("model", model), *roles], setting=setting)
        check_data(job, federation)
        source = job.run.pretrained
        pretrained = Pretrained.open(source, console.say) if source else None
        return cls(job, name, federation, pretrained)._with_backbone()

    def _with_backbone(self) -> "Experiment":
        """Find and check the backbone, if this is a head on another run's."""
        job, run = self.job, self.job.run
        if run.backbone is not None:
            name = run_name(run.backbone, run.goal)
            path = RunFolder(run.output_root, self.setting, job.strategy.seed, name).terminal
            if not path.exists():
                raise InputError(
                    f"--backbone {run.backbone}: there is no {path}. Run that method first, with "
                    f"the same data, seed and goal.{suggestion(run.backbone, builtin_methods())}"
                )
            run = run.model_copy(update={"backbone": None, "backbone_ckpt": path})
        if run.backbone_ckpt is None:
            return self
        ours = {"data_digest": self.federation.manifest.digest, "dataset": self._dataset_name}
        backbone = Backbone.open(run.backbone_ckpt, job.values() | ours)
        if not _inherited(backbone, "shares_backbone", default=True):
            raise InputError(
                f"--backbone_ckpt {backbone.path}: {backbone.algorithm} trains no shared backbone"
            )
        assert isinstance(job.strategy, HeadOptions)
        job.strategy.check_backbone(backbone.algorithm)
        return replace(self, job=replace(job, run=run), backbone=backbone)

    @property
    def _dataset_name(self) -> str:
        setting = find_setting(self.job.run.dataset)
        return (setting and setting.reference_name) or self.job.run.dataset

    @property
    def caveat(self) -> str:
        """What must be said beside the results, of the method or of its backbone's."""
        theirs = self.backbone and _inherited(self.backbone, "caveat", default="")
        return self.job.method.caveat or (f"fitted on the backbone of {theirs}" if theirs else "")

    @property
    def algorithm(self) -> str:
        """The method's name."""
        return short_name(self.job.run.algorithm)

    @property
    def folder(self) -> RunFolder:
        """Where the run writes."""
        run, source = self.job.run, self.backbone.algorithm if self.backbone else None
        name = run_name(run.algorithm, run.goal, source)
        return RunFolder(run.output_root, self.setting, self.job.strategy.seed, name)

    def model(self, seed: int | None = None, *, with_backbone: bool = False) -> Model:
        """Build the initial model, or one from another seed. Only the server reads a backbone."""
        manifest, job = self.federation.manifest, self.job
        seed = job.strategy.seed if seed is None else seed
        model = build_model(job.run, manifest.input_shape, manifest.num_classes, seed)
        if self.pretrained:
            self.pretrained.load_into(model)
        if with_backbone and self.backbone:
            self.backbone.load_into(model)
        if not job.run.fast_path:
            return model
        # Somebody else's method may add noise, prune or clip, and one scalar cannot stand for that.
        crop = job.method in builtin_methods().values() and not job.client.moves_dead_taps_unevenly
        return accelerate(model, manifest.input_shape, crop=crop)

    def strategy(self, model: Model) -> EvaluationStrategy:
        """Build the method's strategy around `model`, inside the evaluation."""
        job = self.job
        method = job.method(model, self.federation.manifest.num_clients, **dict(job.strategy))
        return EvaluationStrategy(method, **dict(job.evaluation))

    def review(self, model: Model) -> list[str]:
        """Refuse a model that the method cannot use. Return what a user should know of the run."""
        manifest, job = self.federation.manifest, self.job
        method = self.strategy(model).strategy
        check_method(job, method, model)
        check_replay(job.run)
        found = [text for text in (incompleteness(manifest), self._leak_warning) if text]
        found += (
            method.review(job.client) + idle_options(job, manifest) + unknown_range(job, manifest)
        )
        if self.backbone or job.method.client.pools_data:
            return found
        return found + idle_clients(job, manifest, model) + tiny_batches(job, manifest, model)

    @property
    def _leak_warning(self) -> str | None:
        inferred = self.federation.manifest.partition.startswith("inferred")
        if not (inferred and self.backbone and not self.backbone.knows_its_data):
            return None
        return (
            "the backbone comes from the reference benchmark, whose partition differs from ours: "
            "it has probably been trained on this run's test images. Use the reference's NPZ files."
        )

    def identity(self) -> dict[str, Any]:
        """Return the part of config.json on which the results depend."""
        values = {key: v for key, v in self.job.values().items() if key not in _INCIDENTAL}
        method = self.job.method
        home = "fedbench.strategies" if method in builtin_methods().values() else method.__module__
        values["algorithm_class"] = f"{home}:{method.__qualname__}"
        if self.job.run.select == "validation":  # The best round's predictor is saved on the way.
            values["save_predictors"] = self.job.run.save_predictors
        values["data_digest"] = self.federation.manifest.digest
        values["pretrained_sha256"] = self.pretrained and self.pretrained.sha256
        return values | ({"backbone_sha256": self.backbone.sha256} if self.backbone else {})

    def defaults(self) -> dict[str, Any]:
        """Return every option's default, which is what a run had that is older than the option."""
        fields = all_fields(self.job.method)
        return {name: to_jsonable_python(field.default) for name, field in fields.items()}

    def check_folder(self, identity: Mapping[str, Any] | None = None) -> None:
        """Refuse a folder that holds another run, or this one if it is not to be resumed."""
        self.folder.check(identity or self.identity(), self.defaults(), resume=self.job.run.resume)

    def config(self, device: str, gpu: str) -> dict[str, Any]:
        """Return config.json: every method's flags, as the reference has it, then provenance."""
        job, backbone = self.job, self.backbone
        return {
            **self.defaults(),
            **job.values(),
            "save_eval_detail": True,  # The reference writes it, and its scripts may look for it.
            **self.identity(),
            "dataset": self._dataset_name,
            "global_rounds": job.strategy.rounds - 1,
            "device": device,
            "backbone_source": backbone and backbone.algorithm,
            **({"backbone_goal": backbone.config.get("goal")} if backbone else {}),
            "backbone_warning": self._leak_warning,
            "run_dir": str(self.folder.path),
            "format_version": run_folder.FORMAT_VERSION,
            "predictor": job.predictor,
            "two_predictors": job.two_predictors,
            "caveat": self.caveat,
            "shares_backbone": job.method.shares_backbone,
            "target": self.federation.manifest.target,
            "data_path": str(self.federation.path),
            "data_partition": self.federation.manifest.partition,
            "data_warning": incompleteness(self.federation.manifest),
            **environment(gpu),
            **EAGER,
        }


def _inherited(backbone: Backbone, fact: str, default: Any) -> Any:
    """Look up a fact about a backbone's method. The reference's config.json lacks it."""
    method = builtin_methods().get(backbone.algorithm)
    return backbone.config.get(fact, getattr(method, fact, default))


def environment(gpu: str) -> dict[str, str]:
    """Return what else the last bits of a result depend on."""
    return {
        "fedbench_version": fedbench.__version__,
        "python_version": platform.python_version(),
        **{f"{name}_version": version(name) for name in ("torch", "torchvision", "numpy", "flwr")},
        "device_name": gpu or f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cpu_kernels": "native" if not gpu and native.library() else "PyTorch's",
    }
