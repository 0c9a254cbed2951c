"""Score a matcher on a validation dataset during training."""

import hashlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import SpooledTemporaryFile, gettempdir

import numpy as np
import torch
from torch import Tensor, nn

from casebench.acceleration.device import Runtime
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.thread_pool import parallel_map
from casebench.datasets.dataset import Dataset
from casebench.datasets.images import read_model_input
from casebench.datasets.loading import load_dataset
from casebench.scoring.config import ScoringConfig
from casebench.scoring.ground_truth import build_ground_truth
from casebench.scoring.protocols import Protocol, get_default_protocols
from casebench.scoring.results import Result
from casebench.scoring.scorer import NoMatchError, score_submission
from casebench.scoring.submissions.base import align_embeddings
from casebench.training.split import TrainingSplit
from casebench.training.validation_checks import check_validation_dataset

MAX_MEMORY_BYTES = 400_000_000  # of decoded images; a larger dataset is kept in a temporary file
BATCH_SIZE = 64


class Validator:
    """The query and gallery images of `val_dataset`, decoded once at `size` (width, height).

    The constructor raises if `val_dataset` cannot be scored, or may not validate a run that trains on `split`
    of `train_dataset` and starts from `weights`.
    """

    def __init__(
        self,
        val_dataset: StrPath | Dataset,
        train_dataset: Dataset,
        split: TrainingSplit,
        size: tuple[int, int],
        *,
        weights: StrPath | None = None,
    ) -> None:
        self.dataset = load_dataset(val_dataset)
        self._size = size
        self._ground_truth = build_ground_truth(self.dataset)
        checksums = check_validation_dataset(self.dataset, train_dataset, split.images["path"], weights)
        self._paths = [*self.dataset.queries["path"], *self.dataset.gallery["path"]]
        self.protocol = self._choose_protocol()
        self.digest = self._compute_digest(checksums)
        self._pixel_file = SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._pixel_file.close)
        self._decode_images()

    def evaluate(self, matcher: nn.Module, runtime: Runtime, metric: str) -> dict[str, float]:
        """Return rank1, mAP and the other scores of `matcher` as fractions, ranked by `metric`.

        `matcher` takes float RGB images from 0 to 255. Its modes and torch's RNG state are left unchanged.
        A non-finite embedding raises FloatingPointError, as a non-finite loss does.
        """
        cuda_devices = [runtime.device] if runtime.device.type == "cuda" else []
        with (
            torch.random.fork_rng(cuda_devices),
            _use_eval_mode(matcher),
            torch.no_grad(),
            runtime.autocast(),
        ):
            batches = [matcher(images.to(runtime.device).float()) for images in self._iter_batches()]
        embeddings = torch.cat(batches).float().cpu().numpy()
        if not np.isfinite(embeddings).all():
            raise FloatingPointError("the embeddings of the validation images are not finite")
        scores = self._score_embeddings(embeddings, self.protocol, metric).scores
        return {name: value for name, value in scores.items() if value is not None}

    def _score_embeddings(self, embeddings: np.ndarray, protocol: Protocol, metric: str) -> Result:
        queries, gallery = np.split(embeddings, [len(self.dataset.queries)])
        submission = align_embeddings("validation", queries, gallery, self._ground_truth)
        return score_submission(submission, self._ground_truth, protocol, ScoringConfig(metric=metric))

    def _choose_protocol(self) -> Protocol:
        """Return the first default protocol under which a query has a match, preferring clothes-changing."""
        protocols = get_default_protocols(self._ground_truth, has_official_trials=False)
        placeholder_embeddings = np.random.default_rng(0).normal(size=(len(self._paths), 2))
        errors = []
        for protocol in sorted(protocols, key=lambda protocol: protocol.name != "clothes-changing"):
            try:
                self._score_embeddings(placeholder_embeddings, protocol, "euclidean")
            except NoMatchError as error:
                errors.append(error)
            else:
                return protocol
        raise CasebenchError(f"`val_dataset` (--val-dataset) {self.dataset.root} is unusable. {errors[-1]}")

    def _compute_digest(self, image_checksums: np.ndarray) -> str:
        """Return a digest of the images, labels and protocol, which does not depend on their directory."""
        hasher = hashlib.sha256(self.protocol.name.encode() + image_checksums.astype("<i8").tobytes())
        for images in (self.dataset.queries, self.dataset.gallery):
            hasher.update(images.select(self.dataset.labels).write_csv().encode())
        return hasher.hexdigest()[:16]

    def _decode_images(self) -> None:
        paths = (self.dataset.root / path for path in self._paths)
        try:
            for image in parallel_map(partial(read_model_input, size=self._size), paths):
                self._pixel_file.write(image.tobytes())
            self._pixel_file.flush()
        except OSError as error:
            raise CasebenchError(
                f"Cannot store the decoded images of `val_dataset` (--val-dataset) in {gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to another directory, or use a smaller dataset."
            ) from error

    def _iter_batches(self) -> Iterator[Tensor]:
        """Yield uint8 images shaped (N, 3, height, width), in channels-last memory format."""
        width, height = self._size
        self._pixel_file.seek(0)
        while content := self._pixel_file.read(BATCH_SIZE * height * width * 3):
            pixels = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            yield pixels.view(-1, height, width, 3).permute(0, 3, 1, 2)


@contextmanager
def _use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Restore each submodule's own mode on exit, since frozen ones stay in eval mode during training."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():  # parents come first, so a child's own mode prevails
            module.train(is_training)
