"""An experiment: a job and its data, checked against each other before anything starts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fedbench.core.errors import InputError, suggestion, within
from fedbench.core.randomness import seeded
from fedbench.core.references import short_name
from fedbench.data.federation import Federation
from fedbench.data.holdout import HoldoutFederation
from fedbench.data.locate import open_dataset, shortcomings
from fedbench.data.samples import HALF
from fedbench.data.settings import find_setting
from fedbench.experiment import checks, lineage, mistakes, own_code
from fedbench.experiment.blueprint import Blueprint
from fedbench.experiment.effects import unused_options
from fedbench.experiment.first_release import kept_defaults
from fedbench.experiment.job import Job, Pairs, Tell, say_nothing
from fedbench.experiment.options import RunOptions
from fedbench.experiment.registry import builtin_methods
from fedbench.models.architectures import build_model, default_name, is_factory
from fedbench.models.factories import from_factory
from fedbench.models.fast.rewrite import REWRITES, accelerate
from fedbench.models.frozen import checksum, frozen_state, on_features, without_frozen
from fedbench.models.hub.source import HubModel, is_hub_name
from fedbench.models.mixins import Autocast, extend
from fedbench.models.model import Model, batch_norms
from fedbench.models.options import ModelOptions
from fedbench.models.text import BUCKETS
from fedbench.storage.backbone import Backbone
from fedbench.storage.pretrained import Pretrained
from fedbench.storage.run_config import unrecorded_options
from fedbench.storage.run_folder import RunFolder, run_name
from fedbench.strategies.evaluation import EvaluationStrategy
from fedbench.strategies.head import HeadOptions

_OF_THE_BLUEPRINT = {*ModelOptions.model_fields, "fast_path", "threads"}
#: The blueprints that have been worked out. A sweep needs the same one for many of its runs.
_blueprints: dict[tuple[Any, ...], Blueprint] = {}


@dataclass(frozen=True)
class Experiment:
    """All that is needed to build a run's server or clients. It holds no weights or samples."""

    job: Job
    #: The name of the data in the run folder's path.
    setting: str
    federation: Federation
    blueprint: Blueprint
    pretrained: Pretrained | None = None
    backbone: Backbone | None = None
    code: own_code.Code = field(default_factory=dict)
    #: The first release's defaults that the run keeps, because it was begun under them.
    former: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, pairs: Pairs, say: Tell = say_nothing, warn: Tell = say_nothing) -> "Experiment":
        """Check the options, and open or prepare the data that they name."""
        return cls.of(Job.for_dataset(pairs, warn), say)

    @classmethod
    def of(
        cls, job: Job, say: Tell = say_nothing, data: tuple[str, Federation] | None = None
    ) -> "Experiment":
        """Check a job against its data, and fill in the options that the data decides.

        `data` is the name and the federation of the job's data set, if that is already open.
        """
        asked = job.run
        name, federation = data or open_dataset(asked.dataset, asked.data_root, say)
        if asked.holdout:
            federation = HoldoutFederation.of(federation, asked.holdout)
        job = job.with_values(_decided_by_data(federation, asked))
        checks.check_data(job, federation)
        source = job.run.pretrained
        pretrained = Pretrained.open(source, say) if source else None
        hub = HubModel.find(str(job.run.model), say) if is_hub_name(job.run.model) else None
        job = job.with_values({"model": hub.name}) if hub else job
        blueprint = Blueprint(federation.manifest.input_shape, federation.manifest.sparse, hub)
        code = own_code.fingerprints(job)
        experiment = cls(job, name, federation, blueprint, pretrained, code=code)
        experiment = experiment._with_backbone(say)
        stored: Mapping[str, Any] = {}
        with suppress(InputError):  # `check_folder` reports a config.json that cannot be read.
            stored = experiment.folder.stored_config()
        blueprint = replace(blueprint, crops_kernels=experiment._crops(stored))
        experiment = replace(experiment, blueprint=blueprint)._with_blueprint(stored)
        return experiment.keeping(kept_defaults(experiment.job, stored))

    def keeping(self, former: Mapping[str, Any]) -> "Experiment":
        """Return the experiment with the `former` defaults applied, except for the unused ones."""
        unused = unused_options(self.job.with_values(former), self.facts())
        former = {name: value for name, value in former.items() if name not in unused}
        return replace(self, job=self.job.with_values(former), former=former)

    def _with_backbone(self, say: Tell) -> "Experiment":
        """Find and check the backbone, if this is a head on another run's."""
        job, run, manifest = self.job, self.job.run, self.federation.manifest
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
        ours: dict[str, Any] = {"data_digest": manifest.digest, "dataset": self.dataset_name}
        if hub := self.blueprint.hub:
            ours["pretrained_sha256"] = hub.sha256
        backbone = Backbone.open(run.backbone_ckpt, job.values() | ours | {**self.code})
        if manifest.partition.startswith("inferred") and not backbone.knows_its_data:
            raise InputError(
                f"--backbone_ckpt {backbone.path} comes from the reference benchmark, whose "
                "partition differs from ours, so it was trained on this run's test images. Put the "
                "reference's NPZ files under --data_root, or train the backbone here."
            )
        if not _of_backbone(backbone, "shares_backbone", default=True):
            raise InputError(
                f"--backbone_ckpt {backbone.path}: {backbone.algorithm} trains no shared backbone"
            )
        assert isinstance(job.strategy, HeadOptions)
        job.strategy.check_backbone(backbone.algorithm)
        job = replace(job, run=run).with_values(backbone.fine_tuning(job.values()))
        pretrained, theirs = self.pretrained, backbone.config
        if theirs.get("frozen_weights") and theirs.get("pretrained") and not pretrained:
            # Each client must load the frozen weights itself, or they would have to be sent.
            with within(f"{backbone.algorithm}'s run froze pretrained weights"):
                pretrained = Pretrained.open(str(theirs["pretrained"]), say)
            job = job.with_values({"pretrained": theirs["pretrained"]})
        return replace(self, job=job, backbone=backbone, pretrained=pretrained)

    def _with_blueprint(self, stored: Mapping[str, Any]) -> "Experiment":
        """Build the model once, unless it is an ordinary one of ours, and note what it shows."""
        job, run, manifest = self.job, self.job.run, self.federation.manifest
        if not (":" in str(run.model) or run.lora or run.freeze != "none" or manifest.is_text):
            return self
        began_sending = stored.get("sends_frozen", "format_version" in stored)
        known = (
            *(run.model_dump_json(include=_OF_THE_BLUEPRINT), self.code.get("model_sha256")),
            *(self.blueprint, manifest.digest, job.changes_inputs),
            self.backbone and (self.backbone.sha256, self.pretrained),
            began_sending,
        )
        if known not in _blueprints:
            if is_factory(run.model) and not began_sending:
                shape, classes = manifest.input_shape or (BUCKETS,), manifest.num_classes
                with seeded(0):
                    from_factory(str(run.model), shape, classes, text=manifest.is_text, verify=True)
            stock, sends = self.stock_model(seed=0), began_sending
            if self.backbone and frozen_state(stock, head=True):
                sends = sends or self.backbone.has_trained(self.stock_model())
            stock.sends_frozen = sends
            blueprint = replace(self.blueprint, sends_frozen=sends)
            _blueprints[known] = blueprint.of_model(stock, job, self.federation)
        return replace(self, blueprint=_blueprints[known])

    @property
    def dataset_name(self) -> str:
        """What config.json calls the data: the reference's name for it, if it has one."""
        setting = find_setting(self.job.run.dataset)
        return (setting and setting.reference_name) or self.job.run.dataset

    @property
    def caveat(self) -> str:
        """The note that must stand beside the results: the method's own, or its backbone's."""
        theirs = self.backbone and _of_backbone(self.backbone, "caveat", default="")
        own = self.job.method.caveat or (f"fitted on the backbone of {theirs}" if theirs else "")
        if self.job.method.caveat and (variant := self.job.method_variant):
            return f"{self.algorithm} + {variant}, a variant of {own}"
        return own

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

    @property
    def pretrained_sha256(self) -> str | None:
        """The digest of the backbone's pretrained weights, from a file or from a hub."""
        source = self.pretrained or self.blueprint.hub
        return source.sha256 if source else None

    def stock_model(self, seed: int | None = None) -> Model:
        """Build the whole initial model as plain PyTorch has it, or one from another seed."""
        manifest, job = self.federation.manifest, self.job
        pixels = manifest.normalisation or HALF
        return build_model(
            job.run,
            manifest.input_shape,
            manifest.num_classes,
            job.strategy.seed if seed is None else seed,
            hub=self.blueprint.hub,
            moments=(pixels.mean, pixels.std),
            load=self.pretrained.load_into if self.pretrained else None,
        )

    def model(self, seed: int | None = None, *, with_backbone: bool = False) -> Model:
        """Build the model that is trained. Only the server reads another run's backbone."""
        stock = self.stock_model(seed)
        if with_backbone and self.backbone:
            self.backbone.load_into(stock)
        return self.trained_form(stock)

    def trained_form(self, stock: Model) -> Model:
        """Return `stock`, which is used up, in its fast form and without its frozen weights."""
        job, blueprint, model = self.job, self.blueprint, stock
        model.sends_frozen = blueprint.sends_frozen
        if blueprint.stores_features:
            model = on_features(stock)
        elif job.run.fast_path and blueprint.left_out != REWRITES:
            crop, without = blueprint.crops_kernels, blueprint.left_out
            model = accelerate(model, blueprint.input_shape, crop=crop, without=without)
        model = without_frozen(model, head=not job.method.replaces_head)
        if blueprint.frozen_weights and not blueprint.hub:  # A hub's files have their own digest.
            model.frozen_checksum = checksum(frozen_state(stock))
        if job.run.precision == "bf16":
            extend(model.base, Autocast)
        return model

    def frozen_weights(self) -> dict[str, Tensor]:
        """Return the frozen weights that the run's files hold. A hub's stay in the hub's files."""
        may_have = self.blueprint.frozen_weights or is_factory(self.job.run.model)
        if self.blueprint.hub or self.blueprint.sends_frozen or not may_have:
            return {}
        return frozen_state(self.stock_model(), head=not self.job.method.replaces_head)

    @property
    def is_simulated(self) -> bool:
        """Whether the clients' samples are at hand. A deployment's server has none."""
        return self.federation.stored is not None

    @property
    def _is_builtin(self) -> bool:
        return self.job.method in builtin_methods().values()

    def _crops(self, stored: Mapping[str, Any]) -> bool:
        """Whether kernels may drop their dead taps. A stored run keeps the form it began in."""
        if self.job.needs_full_shapes:
            return False
        code = self.code.get("code_sha256")
        if "format_version" in stored and stored.get("code_sha256", code) == code:
            # A run that does not record it had cropped kernels if its method lay in strategies/.
            return bool(stored.get("crops_kernels", self._is_builtin))
        return lineage.allows_cropping(self.job.method)

    @property
    def folds(self) -> bool:
        """Whether evaluation may fold BatchNorm into the convolutions."""
        return self.job.run.fast_path and "folding" not in self.blueprint.left_out

    def strategy(self, model: Model) -> EvaluationStrategy:
        """Build the method's strategy for `model`, wrapped in the strategy that evaluates it."""
        job = self.job
        with mistakes.as_bad_input(job.method):
            method = job.method(model, self.federation.manifest.num_clients, **dict(job.strategy))
        method.is_simulated = self.is_simulated
        return EvaluationStrategy(method, **dict(job.evaluation))

    def review(self, model: Model, *, knows_sizes: bool = True) -> list[str]:
        """Refuse a run that could not give a true result. Return what a user should know of it.

        Without `knows_sizes`, the clients have not yet said how many samples they hold.
        """
        manifest, job = self.federation.manifest, self.job
        method = self.strategy(model).strategy
        with mistakes.as_bad_input(job.method):
            mistakes.check_definitions(method)
            of_the_method = checks.check_method(job, method, model, self.blueprint)
            of_the_method += method.review(job.client)
            of_the_method += checks.review_harder_settings(job, method, manifest.target)
        checks.check_replay(job.run)
        if not job.client.same_initial and job.trains and is_factory(job.run.model):
            checks.check_starts_differ(self.model(seed=0), self.model(seed=1))
        checks.check_pixel_range(job, self.federation)
        found = [text for text in (*shortcomings(manifest), self.former_note) if text]
        found += of_the_method
        found += checks.unused_warnings(job, unused_options(job, self.facts()), self.backbone)
        if knows_sizes and job.trains:
            with mistakes.as_bad_input(job.method):
                found += checks.review_training(job, manifest, method, model)
        return found

    @property
    def former_note(self) -> str | None:
        """Say which earlier defaults the run keeps, if it keeps any."""
        # The options that the first release lacked matter only where a short batch is kept.
        hidden = unrecorded_options() if self.job.client.drop_last else {}
        shown = {name: value for name, value in self.former.items() if name not in hidden}
        kept = " ".join(f"--{name} {str(value).lower()}" for name, value in shown.items())
        if not kept:
            return None
        return (
            f"{self.algorithm}'s stored runs keep the defaults that they began under ({kept}). "
            "Delete a run's folder to make it again with today's."
        )

    def facts(self, model: Model | None = None) -> dict[str, Any]:
        """Return the facts that, together with the options, decide which options are unused."""
        job, manifest, backbone = self.job, self.federation.manifest, self.backbone
        home = "fedbench.strategies" if self._is_builtin else job.method.__module__
        facts: dict[str, Any] = {
            "algorithm_class": f"{home}:{job.method.__qualname__}",
            "backbone_source": backbone and backbone.algorithm,
            "on_frozen_backbone": not (job.trains or backbone),
            "target": manifest.target,
        }
        if model is not None:
            facts["has_batch_norm"] = bool(batch_norms(model))
            idle = checks.idle_clients(job, manifest, model) if job.trains else []
            facts["idle_client_count"] = len(idle)
        return facts


def _decided_by_data(federation: Federation, asked: RunOptions) -> dict[str, Any]:
    """Return the options whose values follow from the data. Refuse one that contradicts it."""
    manifest = federation.manifest
    values = {key: getattr(manifest, key) for key in ("num_classes", "num_clients", "img_size")}
    for key, found in values.items():
        if (given := getattr(asked, key)) not in (None, found):
            has = found or "no images"
            raise InputError(f"--{key} {given} contradicts {federation.path}, which has {has}")
    values["model"] = asked.model or default_name(manifest.input_shape)
    if manifest.target is not None:  # A target client's samples must stay with the target.
        if asked.global_test == "pooled":
            raise InputError("--global_test pooled would hand the target's samples to the sources")
        values["global_test"] = "local"
    return values


def _of_backbone(backbone: Backbone, fact: str, default: Any) -> Any:
    """Look up a fact about a backbone's method. The reference's config.json lacks it."""
    method = builtin_methods().get(backbone.algorithm)
    return backbone.config.get(fact, getattr(method, fact, default))
