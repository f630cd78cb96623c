"""The rehearsal: a short trial of a user's method before its run, so that a mistake shows at once.

`miniature` is a run of a few samples, which `watching` and `attributes` observe. `verdict` decides
whether a failure refuses the run, and `traces` undoes what the trial has changed.
"""
