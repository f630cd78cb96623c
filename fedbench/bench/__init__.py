"""`fedbench bench`: how fast this machine trains, beside a loop in plain PyTorch."""
