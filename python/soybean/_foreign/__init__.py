"""The ops that PyTorch computes on a worker's tile, since the engine has no rule for them."""
