"""Runs a loss function, and records its calls on the tensors that depend on a parameter."""
