"""Leaves out the positions of a batch that cannot reach a result, such as its padding."""
