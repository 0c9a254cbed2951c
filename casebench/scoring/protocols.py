"""A protocol defines which images are scored, which pairs are junk and how trials are sampled."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.datasets.published import LLCM_INFRARED, LLCM_VISIBLE, REGDB_CAMERAS
from casebench.scoring.ground_truth import GroundTruth
from casebench.scoring.retrieval.labels import Labels, OutfitRule


@dataclass(frozen=True)
class Protocol:
    name: str
    outfit_rule: OutfitRule = "any"
    _: KW_ONLY
    query_cameras: tuple[int, ...] | None = None
    gallery_cameras: tuple[int, ...] | None = None
    trial_sampling: Literal["seeded", "official"] | None = None
    samples_queries: bool = False  # the trials sample the queries instead of the gallery
    excludes_queries: bool = False  # an item that is also a query is removed from the gallery
    shot_count: int = 1  # images per identity and camera in a trial
    ranks_identities: bool = False  # CMC ranks identities instead of images
    ignored_camera_pair: tuple[int, int] | None = None  # (query camera, gallery camera), in the same room

    def select_images(self, ground_truth: GroundTruth) -> tuple[Labels, Labels]:
        """Return the queries, and the gallery that trials are sampled from."""
        if self.outfit_rule != "any" and "outfit" not in ground_truth.label_names:
            raise CasebenchError(
                f"The {self.name} protocol needs outfit labels, and those given for {ground_truth.name} have "
                "none. Use the market protocol, or add the outfits (in a CSV, as the column 'outfit')."
            )
        gallery = _filter_by_camera(ground_truth.gallery, self.gallery_cameras)
        if self.excludes_queries:
            if ground_truth.query_names is None or ground_truth.gallery_names is None:
                raise CasebenchError(
                    f"The {self.name} protocol of {ground_truth.name} removes the queries from the gallery "
                    "by name, and the submission has no names. Submit embeddings with names."
                )
            gallery = gallery[~np.isin(ground_truth.gallery_names, ground_truth.query_names)[gallery.rows]]
        return _filter_by_camera(ground_truth.queries, self.query_cameras), gallery

    def group_queries(self, queries: Labels, gallery: Labels) -> Iterator[tuple[np.ndarray, Labels]]:
        """Yield the indices of each group of `queries` that search the same images, and those images."""
        if queries.subset is not None:
            for subset in np.unique(queries.subset):
                yield np.flatnonzero(queries.subset == subset), gallery[gallery.subset == subset]
        elif self.ignored_camera_pair is None:
            yield np.arange(len(queries)), gallery
        else:
            query_camera, gallery_camera = self.ignored_camera_pair
            is_affected = queries.camera == query_camera
            yield np.flatnonzero(is_affected), gallery[gallery.camera != gallery_camera]
            yield np.flatnonzero(~is_affected), gallery


MARKET_PROTOCOL = Protocol("market")
CLOTHES_PROTOCOLS = (
    Protocol("general"),
    Protocol("same-clothes", outfit_rule="same"),
    Protocol("clothes-changing", outfit_rule="other"),
)

_PRCC_MULTI_SHOT = (
    Protocol("same-clothes", query_cameras=(2,)),
    Protocol("clothes-changing", query_cameras=(3,)),
)
_PRCC_SINGLE_SHOT = tuple(
    replace(protocol, name=f"{protocol.name}-single-shot", trial_sampling="seeded")
    for protocol in _PRCC_MULTI_SHOT
)
_VC_CLOTHES_CAMERA_PAIRS = (
    Protocol("cameras-2-3", query_cameras=(2, 3), gallery_cameras=(2, 3)),
    Protocol("cameras-3-4", query_cameras=(3, 4), gallery_cameras=(3, 4)),
)
_SYSU_OFFICIAL = tuple(
    Protocol(
        f"{search_mode}-{shot_mode}-shot",
        gallery_cameras=cameras,
        trial_sampling="official",
        shot_count=shot_count,
        ranks_identities=True,
        ignored_camera_pair=(3, 2),
    )
    for search_mode, cameras in (("all", (1, 2, 4, 5)), ("indoor", (1, 2)))
    for shot_mode, shot_count in (("single", 1), ("multi", 10))
)
_SYSU_SEEDED = tuple(
    replace(protocol, name=f"{protocol.name}-seeded", trial_sampling="seeded")
    for protocol in _SYSU_OFFICIAL
    if protocol.shot_count == 1
)
_REGDB_DIRECTIONS = tuple(
    Protocol(
        f"{query}-to-{gallery}",
        query_cameras=(REGDB_CAMERAS[query],),
        gallery_cameras=(REGDB_CAMERAS[gallery],),
    )
    for query, gallery in (("visible", "thermal"), ("thermal", "visible"))
)
_LLCM_DIRECTIONS = tuple(
    Protocol(
        name,
        query_cameras=query_cameras,
        gallery_cameras=gallery_cameras,
        trial_sampling="seeded",
        samples_queries=samples_queries,
        ranks_identities=True,
    )
    for name, query_cameras, gallery_cameras, samples_queries in (
        ("infrared-to-visible", LLCM_INFRARED, LLCM_VISIBLE, False),
        ("visible-to-infrared", LLCM_VISIBLE, LLCM_INFRARED, False),
        # What the authors' test script computes in its visible-to-infrared mode.
        ("sampled-infrared-to-visible", LLCM_INFRARED, LLCM_VISIBLE, True),
    )
)
_NO_JUNK_PROTOCOL = Protocol("standard")
_CROSS_TRACKLET_PROTOCOL = Protocol("cross-tracklet")  # the dataset's `junk_column` makes it so

# These datasets have no generic protocol: it would be meaningless, or mislabel their own junk rule.
_EXCLUSIVE_PROTOCOLS: dict[str | None, tuple[Protocol, ...]] = {
    "sysu": (*_SYSU_OFFICIAL, *_SYSU_SEEDED),
    "regdb": _REGDB_DIRECTIONS,
    "llcm": _LLCM_DIRECTIONS,
    "mars": (Protocol("market", excludes_queries=True), Protocol("queries-in-gallery")),
    **dict.fromkeys(("deepchange", "deepchange-validation"), (_CROSS_TRACKLET_PROTOCOL,)),
    **dict.fromkeys(
        ("celeb-reid", "celeb-reid-light", "last", "last-validation", "chirla"), (_NO_JUNK_PROTOCOL,)
    ),
}
PUBLISHED_PROTOCOLS: dict[str | None, tuple[Protocol, ...]] = {
    **_EXCLUSIVE_PROTOCOLS,
    **dict.fromkeys(("ltcc", "ccvid", "mevid"), CLOTHES_PROTOCOLS),
    "vc-clothes": (*CLOTHES_PROTOCOLS, *_VC_CLOTHES_CAMERA_PAIRS),
    "prcc": (*_PRCC_MULTI_SHOT, *_PRCC_SINGLE_SHOT),
}
ABBREVIATIONS = {"cc": "clothes-changing", "sc": "same-clothes"}
NO_CAMERAS_SUFFIX = "-no-cameras"


def find_protocol(name: str, ground_truth: GroundTruth) -> Protocol:
    """Return the protocol `name`. A dataset's published protocol overrides a generic one of that name."""
    published = PUBLISHED_PROTOCOLS.get(ground_truth.layout, ())
    generic = () if ground_truth.layout in _EXCLUSIVE_PROTOCOLS else (MARKET_PROTOCOL, *CLOTHES_PROTOCOLS)
    protocols = {protocol.name: protocol for protocol in (*generic, *published)}
    prefix, separator, suffix = name.strip().lower().replace("_", "-").partition("-")
    if protocol := protocols.get(ABBREVIATIONS.get(prefix, prefix) + separator + suffix):
        return protocol
    raise CasebenchError(
        f"{ground_truth.name} has no protocol {name!r}. Choose from: {', '.join(protocols)}."
    )


def get_default_protocols(ground_truth: GroundTruth, has_official_trials: bool) -> tuple[Protocol, ...]:
    """Return the default protocols. `has_official_trials` says whether the split file is available."""
    if ground_truth.default_protocol_names:
        return tuple(find_protocol(name, ground_truth) for name in ground_truth.default_protocol_names)
    published = PUBLISHED_PROTOCOLS.get(ground_truth.layout, ())
    if official := _get_official_protocols(published):
        return official if has_official_trials else tuple(p for p in published if p not in official)
    return published or (CLOTHES_PROTOCOLS if "outfit" in ground_truth.label_names else (MARKET_PROTOCOL,))


def _get_official_protocols(protocols: tuple[Protocol, ...]) -> tuple[Protocol, ...]:
    return tuple(protocol for protocol in protocols if protocol.trial_sampling == "official")


def _filter_by_camera(labels: Labels, cameras: tuple[int, ...] | None) -> Labels:
    return labels if cameras is None else labels[np.isin(labels.camera, cameras)]
