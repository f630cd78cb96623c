"""What config.json records of an experiment, and whether a stored run is that experiment."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from fedbench.core.options import declared
from fedbench.data.locate import shortcomings
from fedbench.data.origin import family
from fedbench.experiment import own_code
from fedbench.experiment.effects import describe_options, unused_options
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.job import all_fields, fields_for
from fedbench.models.model import Model
from fedbench.storage import run_folder
from fedbench.storage.resume import read_resume_point
from fedbench.storage.run_config import unrecorded_options
from fedbench.storage.run_folder import changes


def identity(experiment: Experiment) -> dict[str, Any]:
    """Return the part of config.json on which the results depend."""
    fields, given = fields_for(experiment.job.method), experiment.job.values()
    values = {key: v for key, v in given.items() if declared(fields[key], "affects_result")}
    values["algorithm_class"] = experiment.facts()["algorithm_class"]
    values |= {"method_revision": own_code.revision(experiment.job), **experiment.code}
    if experiment.job.run.select == "validation":  # The best round's predictor is saved on the way.
        values["save_predictors"] = experiment.job.run.save_predictors
    values["data_digest"] = experiment.federation.manifest.digest
    values["pretrained_sha256"] = experiment.pretrained_sha256
    return values | ({"backbone_sha256": experiment.backbone.sha256} if experiment.backbone else {})


def frozen_identity(model: Model) -> dict[str, Any]:
    """Return what notices other frozen weights in a resumed run, which no resume point holds."""
    return {"frozen_checksum": model.frozen_checksum and round(model.frozen_checksum, 4)}


def defaults(experiment: Experiment) -> dict[str, Any]:
    """Return every option's default."""
    fields = all_fields(experiment.job.method)
    return {name: to_jsonable_python(field.default) for name, field in fields.items()}


def differences(experiment: Experiment, stored: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Return (key, stored value, wanted value) wherever a stored config.json differs."""
    return changes({**_unrecorded(experiment), **stored}, _effective(experiment, stored))


def check_folder(experiment: Experiment, *, unknown: Collection[str] = (), **known: Any) -> None:
    """Refuse a folder that holds another run, or this one if it is not to be resumed.

    The keys in `unknown` are not compared. The entries in `known` are compared as well.
    """
    wanted = _effective(experiment, experiment.folder.stored_config()) | known
    if starts_over(experiment):
        unknown = [*unknown, *experiment.code]
    wanted = {key: value for key, value in wanted.items() if key not in unknown}
    experiment.folder.check(wanted, _unrecorded(experiment), resume=experiment.job.run.resume)


def starts_over(experiment: Experiment) -> bool:
    """Whether the folder holds a run that stopped at its very start, under other code.

    This is what a user leaves who has just fixed a crash. Nothing is lost by starting again.
    """
    folder, stored = experiment.folder, experiment.folder.stored_config()
    if folder.finished or all(stored.get(key, now) == now for key, now in experiment.code.items()):
        return False
    point = folder.resume_point
    return not point.exists() or read_resume_point(point)[1].rounds_done <= 1


def _effective(experiment: Experiment, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the identity without its unused options. `stored` supplies the model's facts."""
    seen = {key: stored[key] for key in ("has_batch_norm", "idle_client_count") if key in stored}
    unused = unused_options(experiment.job, experiment.facts() | seen)
    if not experiment.backbone:  # It chooses a report's table, even if the method ignores it.
        unused.pop("client_drop_rate", None)
    return {key: value for key, value in identity(experiment).items() if key not in unused}


def _unrecorded(experiment: Experiment) -> dict[str, Any]:
    """Return the values to assume where an older config.json lacks an entry."""
    return defaults(experiment) | unrecorded_options() | {"method_revision": 1, **experiment.code}


def config_of(experiment: Experiment, model: Model, device: str) -> dict[str, Any]:
    """Return config.json: every method's flags, as the reference has it, then facts of the run."""
    job, backbone, facts = experiment.job, experiment.backbone, experiment.facts(model)
    blueprint = experiment.blueprint
    return {
        **defaults(experiment),
        **job.values(),
        "save_eval_detail": True,  # The reference writes it, and its scripts may look for it.
        **identity(experiment),
        "dataset": experiment.dataset_name,
        "global_rounds": job.strategy.rounds - 1,
        "device": device,
        **({"backbone_goal": backbone.config.get("goal")} if backbone else {}),
        "run_dir": str(experiment.folder.path),
        "format_version": run_folder.FORMAT_VERSION,
        "predictor": job.predictor,
        "two_predictors": job.two_predictors,
        "caveat": experiment.caveat,
        "shares_backbone": job.method.shares_backbone,
        "pools_data": job.method.client.pools_data,
        "method_variant": job.method_variant,
        **facts,
        **describe_options(job, facts),
        "left_out_rewrites": [*blueprint.left_out],
        "crops_kernels": blueprint.crops_kernels,
        "model_revision": blueprint.hub and blueprint.hub.revision,
        "frozen_weights": blueprint.frozen_weights or None,
        "sends_frozen": blueprint.sends_frozen,
        "stores_features": blueprint.stores_features,
        **frozen_identity(model),
        "data_path": str(experiment.federation.path),
        "data_partition": experiment.federation.manifest.partition,
        "data_origin": experiment.federation.manifest.origin,
        "data_warning": "; ".join(shortcomings(experiment.federation.manifest)) or None,
        "data_source": experiment.federation.manifest.recipe.get("source"),
        "citation": vars(job.method).get("citation", ""),
        **_harder_facts(experiment),
    }


def _harder_facts(experiment: Experiment) -> dict[str, Any]:
    """Return what config.json says of noise and the harder settings, besides the run's options."""
    manifest = experiment.federation.manifest
    facts: dict[str, Any] = {"data_family": manifest.origin and family(manifest.origin)}
    if manifest.noise:
        facts["data_noise"] = manifest.recipe.get("noise")
    if manifest.long_tail:
        facts["long_tail"] = manifest.long_tail
    if manifest.label_noise:
        facts |= {"label_noise": manifest.label_noise, "noisy_clients": manifest.noisy_clients}
    if experiment.job.strategy.is_private:
        facts["dp_randomness"] = "seeded" if experiment.is_simulated else "system"
    return facts
