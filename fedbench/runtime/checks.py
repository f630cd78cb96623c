"""Refuse data that a job's method or options cannot use, and find options that do nothing."""

from fedbench.data.federation import Federation, Manifest
from fedbench.data.settings import settings
from fedbench.errors import InputError, listing
from fedbench.job import Job


def check_data(job: Job, federation: Federation) -> None:
    """Raise an `InputError` that names the mismatch, if there is one."""
    manifest, asked = federation.manifest, job.run.global_test
    if asked == "file" and manifest.global_counts is None:
        raise InputError(
            f"{federation.path} has no global_test.npz. With --global_test pooled, the union of "
            "the local test sets stands in."
        )
    if asked != "file" and not any(map(any, manifest.test_counts)):
        raise InputError(f"--global_test {asked}: {federation.path} has no local test sets")
    shape = manifest.input_shape
    if (user := job.client.image_option()) and (len(shape) != 3 or shape[0] not in (1, 3)):
        raise InputError(f"{user} needs grey or RGB images, but samples are {list(shape)}")
    absent = [str(c) for c, n in enumerate(zip(*manifest.train_counts, strict=True)) if not any(n)]
    if absent and job.method.needs_every_class:
        raise InputError(
            f"{job.method.__name__} needs a training sample of every class, "
            f"and no client has one of class {listing(absent)}"
        )
    if job.method.needs_target and manifest.target is None:
        raise InputError(
            f"{job.method.__name__} needs a target client, and {federation.path} has none: use "
            "`fedbench adapt`, or `fedbench prepare` with --target"
        )
    if manifest.target is not None and not any(manifest.test_counts[manifest.target]):
        raise InputError(f"the target, client {manifest.target}, has no test samples")
    if job.run.select == "validation" and not manifest.validation_counts:
        raise InputError(
            "--select validation needs a target with validation samples: prepare it with "
            "--validation_share, or for the controlled shift with a --target_share below 1"
        )


def idle_options(job: Job, manifest: Manifest) -> list[str]:
    """Return a warning for each set of options that are not at their defaults, to no effect."""
    client, setting = job.client, settings().get(manifest.setting or "")
    defaults = {name: field.default for name, field in type(client).model_fields.items()}
    defaults |= setting.defaults_for(job.method.__name__) if setting else {}
    changed = [name for name, value in client if value != defaults[name]]
    unread = {job.method.__name__: job.method.client.ignores}
    if client.optimizer != "sgd":
        unread[f"--optimizer {client.optimizer}"] = ("momentum",)
    if manifest.target is None:
        unread["a federation without a target"] = ("target_batch_size", "target_learning_rate")
    flags = {who: [f"--{n}" for n in changed if n in names] for who, names in unread.items()}
    return [f"{who} has no use for {listing(given)}" for who, given in flags.items() if given]
