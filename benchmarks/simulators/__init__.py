"""The same FedAvg run in other simulators, each with one single-threaded worker a core.

Each is a program: `python -m benchmarks.simulators.NAME FEDERATION DEVICE RESULT.json`.
"""
