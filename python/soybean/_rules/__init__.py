"""For each ATen op, the engine's ops that compute it."""

from soybean._rules import attention, elementwise, images, indexing, losses, movement, products, rows
from soybean._rules.table import rule_of

__all__ = ["attention", "elementwise", "images", "indexing", "losses", "movement", "products", "rows", "rule_of"]
