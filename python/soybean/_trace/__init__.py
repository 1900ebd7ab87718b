"""From a PyTorch function to the calls of the engine's builder."""
