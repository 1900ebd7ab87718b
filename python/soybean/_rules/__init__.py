"""For each ATen op, the engine's ops that compute it."""

from soybean._rules import attention, elementwise, images, indexing, losses, movement, products, rows
from soybean._rules.table import RULES

__all__ = ["RULES", "attention", "elementwise", "images", "indexing", "losses", "movement", "products", "rows"]
