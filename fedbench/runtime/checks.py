"""Hold a job against its data and its model: what must be refused, and what needs a warning."""

import torch

from fedbench.config import RunOptions
from fedbench.data.federation import Federation, Manifest
from fedbench.data.settings import settings
from fedbench.errors import InputError, listing
from fedbench.job import Job
from fedbench.messages import TRAIN
from fedbench.models.fast import native
from fedbench.models.model import Model, batch_norms, smallest_batch, trace
from fedbench.runtime.resources import resolve_device
from fedbench.strategies.base import Strategy
from fedbench.training.batches import cut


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


def check_method(job: Job, method: Strategy, model: Model) -> None:
    """Raise an `InputError` if the method cannot use the model, or give what the run asks for."""
    name = job.method.__name__
    if method.client.needs_backbone and not any(p.requires_grad for p in model.base.parameters()):
        raise InputError(f"{name} trains a backbone, and {job.run.model} has none")
    whole = method.shares_backbone and method.state["model"].keys() == model.state_dict().keys()
    if job.run.dissimilarity and not whole:
        raise InputError(f"--dissimilarity needs a global model, and {name} has none")
    phases = [exchange.phase for exchange in method.exchanges]
    late = method.personalises_at_the_end or (
        TRAIN in phases and phases[-1] != method.closing_phase
    )
    if job.run.select == "validation" and late:
        raise InputError(
            f"--select validation has no rounds to choose from: {name} builds its predictor only "
            "after the last one"
        )


def check_replay(options: RunOptions) -> None:
    """Refuse the tape where it would not give the bits of the same run without it."""
    if options.replay != "tape":
        return
    if resolve_device(options.device) != "cpu":
        raise InputError("--replay tape imitates a GPU on a CPU: add --device cpu")
    if options.fast_path and options.threads == 1 and native.library():
        raise InputError("--replay tape cannot record the CPU's C kernels: add --fast_path false")


def idle_clients(job: Job, manifest: Manifest, model: Model) -> list[str]:
    """Return a warning if any client is too small for a step. A method may refuse such a target."""
    sizes = [sum(counts) for counts in manifest.train_counts]
    least = [job.client.fewest_samples(model)] * len(sizes)
    if (target := manifest.target) is not None:
        own = job.client.of_target()
        if own.batch_size < smallest_batch(model):
            raise InputError("--target_batch_size 1: BatchNorm cannot train on one sample")
        batches = cut(torch.arange(sizes[target]), own.batch_size, own.shortest_batch(model))
        own.check_target(len(batches))
        least[target] = own.fewest_samples(model)
    if not (idle := [k for k, size in enumerate(sizes) if size < least[k]]):
        return []
    counted = job.method.client.weighs_when_idle
    fate = "leave the model unchanged, at their full weight" if counted else "are left out"
    return [
        f"clients with fewer than {least[idle[0]]} training samples take no step and {fate}. "
        f"That is {len(idle)} of {len(sizes)}: {listing(idle, 50)}"
    ]


def tiny_batches(job: Job, manifest: Manifest, model: Model) -> list[str]:
    """Return a warning if a last batch leaves a BatchNorm two or three values to normalise."""
    last = [
        (job.client.of_target() if k == manifest.target else job.client).last_batch(sum(counts))
        for k, counts in enumerate(manifest.train_counts)
    ]
    tiny, norms = [k for k, size in enumerate(last) if size in (2, 3)], batch_norms(model)
    calls = trace(model, manifest.input_shape, norms) if tiny and norms else []
    if not any(y[0, 0].numel() == 1 for _, _, y in calls):
        return []
    return [
        "some clients end each epoch with a batch of 2 or 3 samples, on which this model's "
        "BatchNorm can make one step wreck the weights. --drop_last true leaves it out. "
        f"They are: {listing(tiny, 50)}"
    ]


def unknown_range(job: Job, manifest: Manifest) -> list[str]:
    """Return a warning if something works on pixels whose range the data does not record."""
    if not (user := job.client.image_option()) or manifest.normalisation is not None:
        return []
    return [
        f"{user} needs the range of the pixels, which this data does not record: it takes "
        "[−1, 1]. For the reference's files, name their setting as --dataset."
    ]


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
