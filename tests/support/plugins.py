"""Methods from outside the package, which misbehave or report on request."""

import errno
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch.nn.functional import cross_entropy, dropout

from fedbench import option
from fedbench.clients import ClientOptions, FedRODClient
from fedbench.core.messages import Key
from fedbench.runtime.rehearsal.miniature import RUN_ID
from fedbench.strategies import FedROD


def assigned_gpus():
    """Those that Ray has given this process. The environment's could be inherited."""
    ray = sys.modules.get("ray")
    return ",".join(map(str, ray.get_gpu_ids())) if ray and ray.is_initialized() else None


class FaultOptions(ClientOptions):
    fault: str = option("", "what it does in round 2, once for each file in `fuses`")
    culprit: int = option(3, "the client that does it")
    fuses: str = option("", "a folder")
    log: str = option("", "a folder in which each training call leaves a note")


class FaultyClient(FedRODClient):
    options: FaultOptions

    def loss(self, x, y):
        """Use the global generator too, as dropout does."""
        return super().loss(x, y) + cross_entropy(self.model(dropout(x, 0.1)), y)

    def optimizer(self, *args):
        optimizer = super().optimizer(*args)
        self.rate = optimizer.lr
        return optimizer

    def on_train(self, download):
        upload = super().on_train(download)
        if download.scalars[Key.SAVE].startswith(RUN_ID):
            return upload
        if self.options.log:
            note = {
                "step": self.step,
                "client": self.client_id,
                "pid": os.getpid(),
                "gpus": assigned_gpus(),
                "threads": torch.get_num_threads(),
                "epochs": self.options.local_epochs,
                "rate": self.rate,
            }
            Path(self.options.log, f"{self.step}-{self.client_id}").write_text(json.dumps(note))
        due = self.options.fuses and self._is_due()
        if due and (fuse := next(Path(self.options.fuses).iterdir(), None)):
            fuse.unlink()
            self._misbehave(upload)
        return upload

    def _is_due(self):
        return (self.step, self.client_id) == (2, self.options.culprit)

    def _misbehave(self, upload):
        match self.options.fault:
            case "raise":
                raise KeyError("a bug in the plug-in")
            case "warn":
                warnings.warn("a doubt in the plug-in", stacklevel=1)
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(3600)
            case "nan":
                upload["model"]["head.bias"][0] = np.nan
            case "shape":
                upload["model"]["head.bias"] = upload["model"]["head.bias"][:1]
            case "disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            case "memory":
                raise torch.OutOfMemoryError("CUDA out of memory")


class Faulty(FedROD):
    client = FaultyClient


def notes(folder):
    return [json.loads(file.read_text()) for file in Path(folder).iterdir()]


class FarAwayOptions(FaultOptions):
    near: str = option("", "a path that only the first machine sees")


class FarAwayClient(FaultyClient):
    """It misbehaves on another machine, once that has made states in an earlier round."""

    options: FarAwayOptions
    steps_here: ClassVar[set] = set()

    def _is_due(self):
        self.steps_here.add(self.step)
        return len(self.steps_here) > 1 and not Path(self.options.near).exists()


class FarAway(FedROD):
    client = FarAwayClient
