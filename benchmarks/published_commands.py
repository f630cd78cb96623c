"""Run the 140 published commands, each cut down to one short round, and report any that fail.

The five settings must be prepared under `--data_root`, in whatever size. It can be run again after
a stop, and side by side on different `--settings`.
"""

import argparse
import os
import sys
import time
from pathlib import Path

from fedbench.cli.main import main as fedbench
from fedbench.data.settings import find_setting

COMMANDS = Path(__file__).parents[1] / "tests" / "golden" / "benchmark-commands.txt"
#: Each replaces the published value, where the command has that flag.
FEWER = {
    "--global_rounds": "0",
    "--local_epochs": "1",
    "--plocal_epochs": "1",
    "--etf_personalization_rounds": "1",
    "--etf_personalization_inner_steps": "1",
    "--pfedgm_local_epochs": "1",
    "--pfedgm_lbfgs_rounds": "1",
    "--btfl_personal_epochs": "1",
    "--the_personal_epochs": "1",
    "--flog_map_iters": "200",
}


def main() -> int:
    """Return the number of commands that failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_root", type=Path, default=Path("dataset"))
    parser.add_argument("--folder", type=Path, default=Path("results/published"))
    parser.add_argument("--settings", nargs="*", help="by default all five")
    options = parser.parse_args()
    ours = ["--data_root", str(options.data_root.absolute()), "--device", "auto"]
    ours += ["--runtime", "inline", "--resume", "--quiet"]
    ours += ["--drop_last", "false"]  # so that clients smaller than a batch train too
    lines = [line.split() for line in COMMANDS.read_text().splitlines()[1:]]
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)  # The commands name their backbones by relative paths.
    failed = 0
    for words in sorted(lines, key=lambda words: "--backbone_ckpt" in words):
        flags = dict(zip(words[::2], words[1::2], strict=True))
        setting = find_setting(flags["--dataset"])
        assert setting is not None
        if options.settings and setting.name not in options.settings:
            continue
        fewer = [word for pair in FEWER.items() if pair[0] in flags for word in pair]
        began, status = time.monotonic(), fedbench(["run", *words, *fewer, *ours])
        failed += bool(status)
        backbone = Path(flags.get("--backbone_ckpt", "")).name.partition("_")[0]
        outcome = f"FAILED with {status}" if status else f"{time.monotonic() - began:.0f} s"
        print(f"{setting.name:<9}{flags['--algorithm']:<11}{backbone:<9}{outcome}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(bool(main()))
