"""Outfit labels that agree with the clothes, after a user has set or edited their factors."""

from collections.abc import Hashable, Iterable

from casebench.core.sampling import Row
from casebench.synthesis.smpl_reid.factor_table import NO_TEXTURE

# The factors that distinguish outfits. A different neckline, fit or shoe is not a change of clothes.
OUTFIT_FACTORS = frozenset(
    garment + suffix
    for garment in ("top", "bottom")
    for suffix in ("", "_colour", "_accent", "_pattern", "_texture")
)
_PATTERNS_WITHOUT_ACCENT = ("plain", "denim")


def relabel_outfits(rows: Iterable[Row]) -> list[int]:
    """Return labels that, within an identity, are equal exactly when the clothes are.

    Clothes keep the `outfit` of their first row, unless earlier clothes have that label.
    """
    labels_by_identity: dict[int, dict[Hashable, int]] = {}
    max_labels: dict[int, int] = {}
    keys = []
    for row in rows:
        identity = row["identity"]
        clothes = _describe_garment(row, "top"), row["top"] == "dress" or _describe_garment(row, "bottom")
        labels_by_identity.setdefault(identity, {}).setdefault(clothes, row["outfit"])
        max_labels[identity] = max(max_labels.get(identity, 0), row["outfit"])
        keys.append((identity, clothes))
    for identity, labels in labels_by_identity.items():
        used_labels = set()
        for key, label in labels.items():
            if label in used_labels:
                max_labels[identity] += 1
                labels[key] = max_labels[identity]
            used_labels.add(label)
    return [labels_by_identity[identity][clothes] for identity, clothes in keys]


def _describe_garment(row: Row, garment: str) -> Hashable:
    texture = row.get(f"{garment}_texture", NO_TEXTURE)
    if texture != NO_TEXTURE:
        return row[garment], texture
    pattern = row[f"{garment}_pattern"]
    accent = None if pattern in _PATTERNS_WITHOUT_ACCENT else row[f"{garment}_accent"]
    return row[garment], row[f"{garment}_colour"], pattern, accent
