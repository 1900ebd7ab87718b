"""For each ATen op, the engine's ops that compute it."""

from soybean._rules import (
    attention,
    blocks,
    elementwise,
    images,
    indexing,
    losses,
    movement,
    picking,
    products,
    rows,
    volumes,
)
from soybean._rules.table import has_rule, rule_of

__all__ = [
    "attention",
    "blocks",
    "elementwise",
    "has_rule",
    "images",
    "indexing",
    "losses",
    "movement",
    "picking",
    "products",
    "rows",
    "rule_of",
    "volumes",
]
