"""The pictures that the clothes parser learns from, and how they are made to look like surveillance crops."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.io import loadmat

from casebench import load_dataset
from casebench.datasets.images import read_image
from casebench.recolour.regions import HEIGHT, WIDTH, Region

CCP_TAGS = {
    Region.SKIN: "skin bracelet earrings glasses gloves necklace ring sunglasses watch",
    Region.HAIR: "hair hat",
    Region.UPPER: "blazer blouse bodysuit bra cape cardigan coat dress hoodie intimate jacket jumper "
    "romper scarf shirt suit sweater sweatshirt swimwear t-shirt tie top vest",
    Region.LOWER: "belt jeans leggings panties pants shorts skirt stockings tights",
    Region.SHOES: "boots clogs flats heels loafers pumps sandals shoes sneakers socks wedges",
    Region.BAG: "accessories bag purse wallet",
}
WAIST = 0.46  # of a person's height, from the top: one-piece garments are cut here
KEPT_HEIGHT, MARKET_PHOTOS = 256, 5000


class Labelled(NamedTuple):
    image: np.ndarray
    regions: np.ndarray


def ccp_split(number: int) -> str:
    """Of every 20 photos, 3 are held out for the final figure, 1 is for tuning and 16 are for training."""
    return {0: "test", 7: "test", 14: "test", 10: "tune"}.get(number % 20, "train")


def read_ccp(root: Path, split: str) -> list[Labelled]:
    tags = [str(tag[0]) for tag in loadmat(root / "label_list.mat")["label_list"][0]]
    region_of = {tag: region for region, names in CCP_TAGS.items() for tag in names.split()}
    table = np.array([region_of.get(tag, Region.BACKGROUND) for tag in tags], np.uint8)
    one_piece = np.isin(tags, ["dress", "romper"])
    found = []
    for path in sorted((root / "annotations/pixel-level").glob("*.mat")):
        if ccp_split(int(path.stem)) == split and (truth := loadmat(path)["groundtruth"]).any():
            image = read_image(root / f"photos/{path.stem}.jpg")
            size = (image.shape[1] * KEPT_HEIGHT // image.shape[0], KEPT_HEIGHT)
            truth = cv2.resize(truth, size, interpolation=cv2.INTER_NEAREST_EXACT)
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
            found.append(Labelled(image, _cut_at_waist(table[truth], one_piece[truth])))
    return found


def read_renders(root: Path) -> list[Labelled]:
    """Read the training half of a set made by `render-smpl --labels parts`."""
    found = []
    for row in load_dataset(root).images.filter(split="train").iter_rows(named=True):
        parts = read_image(root / row["parts_path"])[..., 0]
        dress = (parts == Region.UPPER) & ~(parts == Region.LOWER).any()
        found.append(Labelled(read_image(root / row["path"]), _cut_at_waist(parts, dress)))
    return found


def market_training_photos(root: Path) -> list[Path]:
    """Take photos evenly from the training split, in interleaved order. No test identity is ever seen."""
    market = load_dataset(root)
    paths = market.images.filter(split="train")["path"]
    taken = [market.root / paths[n * len(paths) // MARKET_PHOTOS] for n in range(MARKET_PHOTOS)]
    return [path for start in range(20) for path in taken[start::20]]


def street_crop(person: Labelled, rng: np.random.Generator, neighbour: Labelled | None = None) -> Labelled:
    """Frame a person loosely as a detector does, then blur, fade and compress as a far camera does."""
    image, regions = _frame(person, rng, rng.normal(0, 0.06))
    if neighbour is not None:
        other, shape = _frame(neighbour, rng, rng.choice([-1, 1]) * rng.uniform(0.33, 0.6))
        image = np.where(((shape > 0) & (regions == 0))[..., None], other, image)
    image = cv2.resize(image, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA).astype(np.float32)
    image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.1))
    return Labelled(compress(fade(image, rng), rng), np.ascontiguousarray(regions[1::2, 1::2]))


def fade(image: np.ndarray, rng: np.random.Generator, strength: float = 1.0) -> np.ndarray:
    saturation, contrast = 1 + strength * rng.uniform([-0.45, -0.35], [0.15, 0.1])
    mix = (saturation * np.eye(3) + (1 - saturation) / 3) * contrast * rng.normal(1, 0.04, (3, 1))
    lift = np.full((3, 1), (1 - contrast) * 90 + rng.normal(0, 10))
    return cv2.transform(image.astype(np.float32), np.hstack([mix, lift])).clip(0, 255).astype(np.uint8)


def compress(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    coded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 90))])[1]
    return np.asarray(cv2.imdecode(coded, cv2.IMREAD_COLOR_RGB))


def overlaps(found: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Give intersection over union, pooled over all pixels, for the clothes as one and for each region."""
    groups = {"clothes": [Region.UPPER, Region.LOWER]} | {region.name.lower(): [region] for region in Region}
    masks = {name: (np.isin(found, group), np.isin(truth, group)) for name, group in groups.items()}
    return {name: round(float((a & b).sum() / (a | b).sum()), 3) for name, (a, b) in masks.items()}


def _frame(person: Labelled, rng: np.random.Generator, aside: float) -> Labelled:
    """Cut a box at twice the parser's size, with the person `aside` of its width from the middle."""
    left, top, width, height = cv2.boundingRect(person.regions)
    tall = height * rng.uniform(1.0, 1.25)
    wide = tall * rng.uniform(0.36, 0.48) * rng.choice([-1, 1])
    x, y = left + width / 2 + aside * wide, top + height / 2 + rng.normal(0, 0.025) * tall
    box = np.array([[wide / (2 * WIDTH), 0, x - wide / 2], [0, tall / (2 * HEIGHT), y - tall / 2]])
    size, inverse = (2 * WIDTH, 2 * HEIGHT), cv2.WARP_INVERSE_MAP
    return Labelled(
        cv2.warpAffine(person.image, box, size, None, cv2.INTER_LINEAR | inverse, cv2.BORDER_REPLICATE),
        cv2.warpAffine(person.regions, box, size, None, cv2.INTER_NEAREST | inverse),
    )


def _cut_at_waist(regions: np.ndarray, one_piece: np.ndarray) -> np.ndarray:
    _, top, _, height = cv2.boundingRect(np.ascontiguousarray(regions))
    below = np.arange(len(regions))[:, None] > top + WAIST * height
    return np.where(one_piece & below, np.uint8(Region.LOWER), regions)
