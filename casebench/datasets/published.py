"""What is known of each published dataset, by the key of its layout."""

from dataclasses import dataclass, field
from typing import Any

from casebench.datasets.dataset import TRACKLET_COLUMN

SYSU_INFRARED = (3, 6)  # cameras
REGDB_CAMERAS = {"visible": 1, "thermal": 2}
LLCM_INFRARED_OFFSET = 10  # both modalities number their cameras from 1 to 9; this is added to the infrared
LLCM_LOCATION_COLUMN = "location"  # the published number of the camera
LLCM_VISIBLE = tuple(range(LLCM_INFRARED_OFFSET))  # 0 is a training image whose name has no camera
LLCM_INFRARED = tuple(LLCM_INFRARED_OFFSET + camera for camera in LLCM_VISIBLE)
DEEPCHANGE_PATH_PATTERN = r"(?:^|/)(?:train-set|(?:val|test)-set-(?:query|gallery))/[A-Za-z][0-9]+_[A-Za-z]"


@dataclass(frozen=True)
class PublishedDataset:
    name: str
    size: tuple[int, int] | None = None  # query and gallery items without junk, where they are confirmed
    traits: dict[str, Any] = field(default_factory=dict)  # fields of Dataset
    base_layout: str | None = None  # a layout with the same names, from which only `size` tells it apart


_CC_BY = {"redistribution": "allowed", "licence": "CC BY 4.0"}
_RESTARTS = {"restarts_identities": True}
_VIDEO = {"ranks_tracklets": True}
_VALIDATION = {"is_validation": True}
_DEEPCHANGE = {"junk_column": TRACKLET_COLUMN, "forbids_display": True}
_CHIRLA = {"junk_column": "path", "pairs_subsets": True, "shares_identities": True}
_SELECTED = {"is_selected_by_list": True}
_REGDB = {"infrared_cameras": (REGDB_CAMERAS["thermal"],)}
_LLCM = {"infrared_cameras": LLCM_INFRARED, "junk_column": LLCM_LOCATION_COLUMN}

PUBLISHED_DATASETS = {
    "market": PublishedDataset("Market-1501", (3368, 15913)),
    "duke": PublishedDataset("DukeMTMC-reID", (2228, 17661)),
    "occluded-duke": PublishedDataset("Occluded-Duke", (2210, 17661), base_layout="duke"),
    "msmt17": PublishedDataset("MSMT17", (11659, 82161), _RESTARTS),
    "cuhk03-detected": PublishedDataset("CUHK03-NP detected", (1400, 5332), base_layout="directory"),
    "cuhk03-labeled": PublishedDataset("CUHK03-NP labeled", (1400, 5328), base_layout="directory"),
    "prcc": PublishedDataset("PRCC"),
    "ltcc": PublishedDataset("LTCC"),
    "vc-clothes": PublishedDataset("VC-Clothes"),
    "nkup": PublishedDataset("NKUP"),
    "celeb-reid": PublishedDataset("Celeb-reID", (2972, 11006), _RESTARTS),
    "celeb-reid-light": PublishedDataset("Celeb-reID-light", (887, 934), _RESTARTS, "celeb-reid"),
    "last": PublishedDataset("LaST", (10176, 125353)),
    "last-validation": PublishedDataset("LaST validation", (100, 21279), _VALIDATION),
    "deepchange": PublishedDataset("DeepChange", traits=_DEEPCHANGE),
    "deepchange-validation": PublishedDataset(
        "DeepChange validation", traits=_DEEPCHANGE | _VALIDATION | _SELECTED
    ),
    "chirla": PublishedDataset("CHIRLA", traits=_CHIRLA | _CC_BY),
    "sysu": PublishedDataset(
        "SYSU-MM01", (3803, 6775), {"infrared_cameras": SYSU_INFRARED, "training_splits": ("train", "val")}
    ),
    "regdb": PublishedDataset("RegDB", traits=_REGDB | _RESTARTS | _SELECTED),
    "llcm": PublishedDataset("LLCM", traits=_LLCM | _RESTARTS),
    "ccvid": PublishedDataset("CCVID", traits=_VIDEO),
    "mevid": PublishedDataset("MEVID", traits=_VIDEO | _CC_BY),
    "mars": PublishedDataset("MARS", (1980, 11310), _VIDEO),
}


def find_layout_by_size(layout: str, size: tuple[int, int]) -> str:
    """Return the key of the dataset that has the names of `layout` and exactly `size`, or else `layout`."""
    keys = (
        key for key, entry in PUBLISHED_DATASETS.items() if (entry.base_layout, entry.size) == (layout, size)
    )
    return next(keys, layout)
