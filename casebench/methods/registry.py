"""The method registry. It imports nothing heavy, because the command line reads its choices here."""

import linecache
import re
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from casebench.core.errors import CasebenchError
from casebench.core.validation import check_choice
from casebench.methods.plugin_source import compute_source_digest, find_source_files
from casebench.scoring.config import METRICS


class MethodSpec(NamedTuple):
    """What is known of a method without importing it."""

    title: str
    description: str  # the mechanism that defines the method
    target: str | type  # "module:name" within casebench.methods, or a plugin's class
    metric: str = "euclidean"
    components: tuple[str, ...] = ()  # the components that `without` may disable
    origin: str = "reimplemented"
    needs_keypoints: bool = False  # whether training needs keypoints
    revision: int = 1  # incremented when the same config starts to train a different model
    source_files: tuple[Path, ...] = ()  # of a plugin
    source_digest: str = ""  # of a plugin's source, as it was when the plugin was loaded

    def load(self) -> Any:
        """Import and return the method's class, or a descriptor's function."""
        if isinstance(self.target, str):
            return resolve_name(f"casebench.methods.{self.target}")
        return self.target


METHODS = {
    "casenet": MethodSpec(
        title="CASE-Net",
        description="one feature for colour and grey, from which a generator reconstructs the image",
        target="learned.casenet:CaseNet",
        components=("identity", "triplet", "reconstruction", "feature-adversary", "image-adversary"),
    ),
    "casenet-plus": MethodSpec(
        title="casenet-plus",
        description="the garments are recoloured in every training image",
        target="learned.casenet_plus:CaseNetPlus",
        metric="cosine",
        components=("repaint", "prints", "close-up", "view-statistics"),
        origin="ours",
        revision=3,
    ),
    "bot": MethodSpec(
        title="BoT",
        description="the strong baseline: identity loss and batch-hard triplet loss",
        target="learned.bot:BagOfTricks",
        metric="cosine",
        components=("identity", "triplet"),
    ),
    "verif-identif": MethodSpec(
        title="Verif-Identif",
        description="identity loss, plus a verification loss on pairs",
        target="learned.verif_identif:VerifIdentif",
        metric="cosine",
    ),
    "svdnet": MethodSpec(
        title="SVDNet",
        description="an embedding layer that is orthogonalized seven times",
        target="learned.svdnet:SvdNet",
        metric="cosine",
    ),
    "fd-gan": MethodSpec(
        title="FD-GAN",
        description="a pose-guided generator makes the feature independent of pose",
        target="learned.fd_gan:FdGan",
        metric="cosine",
        needs_keypoints=True,
    ),
    "part-aligned": MethodSpec(
        title="Part-aligned",
        description="bilinear pooling of an appearance map with a part map",
        target="learned.part_aligned:PartAligned",
    ),
    "pcb": MethodSpec(
        title="PCB",
        description="six horizontal stripes, each with its own classifier",
        target="learned.pcb:Pcb",
    ),
    "dg-net": MethodSpec(
        title="DG-Net",
        description="trains on generated images of one identity in another's appearance",
        target="learned.dg_net:DgNet",
        revision=3,
    ),
    "cmgan": MethodSpec(
        title="cmGAN",
        description="triplets across modalities, against a modality classifier",
        target="learned.cmgan:CmGan",
    ),
    "aligngan": MethodSpec(
        title="AlignGAN",
        description="translates colour into infrared, then aligns the features too",
        target="learned.aligngan:AlignGan",
        metric="cosine",
        revision=2,
    ),
    "one-stream": MethodSpec(
        title="One-stream",
        description="one network for both modalities",
        target="learned.rgb_infrared:OneStream",
        metric="cosine",
    ),
    "two-stream": MethodSpec(
        title="Two-stream",
        description="each modality has its own early layers",
        target="learned.rgb_infrared:TwoStream",
        metric="cosine",
    ),
    "zero-padding": MethodSpec(
        title="Zero-padding",
        description="each modality has its own input channel",
        target="learned.rgb_infrared:ZeroPadding",
        metric="cosine",
    ),
    "cal": MethodSpec(
        title="CAL",
        description="an adversarial loss against a clothes classifier",
        target="learned.cal:Cal",
        metric="cosine",
        revision=3,
    ),
}

# Handcrafted descriptors, which need no training. Each maps one RGB image to one vector.
DESCRIPTORS = {
    "histogram": MethodSpec(
        title="colour histogram",
        description="HSV colours in six stripes",
        target="handcrafted.histogram:compute_colour_histogram",
        origin="ours",
    ),
    "hog": MethodSpec(
        title="HOG",
        description="histograms of gradient directions",
        target="handcrafted.hog:compute_hog",
    ),
    "lomo": MethodSpec(
        title="LOMO",
        description="the maxima of colour and texture histograms along each row",
        target="handcrafted.lomo:compute_lomo",
    ),
}


def list_methods() -> dict[str, MethodSpec]:
    """Return every method by name: first the trainable methods, then the handcrafted descriptors."""
    return METHODS | DESCRIPTORS


def register[Class: type](name: str, metric: str = "euclidean") -> Callable[[Class], Class]:
    """Return a decorator that makes a `Method` subclass available to `train`, `embed` and `benchmark`."""
    check_choice("metric", metric, METRICS)
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,63}", name):  # it becomes a directory name
        raise CasebenchError(f"{name!r} cannot name a method. Use lower-case letters, digits and hyphens.")
    existing_spec = list_methods().get(name)
    if existing_spec and isinstance(existing_spec.target, str):
        raise CasebenchError(f"casebench has a method {name!r} of its own. Choose another name.")
    caller_filename = sys._getframe(1).f_code.co_filename
    source_files = find_source_files(Path(caller_filename))
    sources = [path.read_bytes() for path in source_files]
    if not sources:  # a notebook cell has no file, but its source is in linecache
        sources = ["".join(linecache.getlines(caller_filename)).encode()]

    def register_class(cls: Class) -> Class:
        METHODS[name] = MethodSpec(
            title=name,
            description=(cls.__doc__ or "").strip().partition("\n")[0],
            target=cls,
            metric=metric,
            origin="yours",
            source_files=source_files,
            source_digest=compute_source_digest(sources),
        )
        return cls

    return register_class


def find_method(name: str) -> MethodSpec:
    """Return the spec of the trainable method `name`."""
    if name in DESCRIPTORS:
        raise CasebenchError(f"{name} needs no training. Run `casebench embed {name}`.")
    if name not in METHODS:
        raise CasebenchError(
            f"{name!r} is not a known method. Choose from: {', '.join(METHODS)}. For a method of your own, "
            "start the command with `casebench --plugin FILE.py`, or import that file in Python."
        )
    return METHODS[name]
