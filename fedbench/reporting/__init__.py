"""From run folders to tables and figures. Nothing here imports PyTorch, Flower or Ray."""
