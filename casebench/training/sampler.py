"""The trainer's PK sampler. It uses only tensor operators of fixed shapes, so it can run on any device."""

from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor

from casebench.core.errors import CasebenchError
from casebench.methods.batch import BatchSpec
from casebench.methods.config import TrainConfig
from casebench.training.split import TrainingSplit

MAX_CANDIDATES = 1024  # per identity and batch; a larger identity is subsampled first


class SampledRows(NamedTuple):
    rows: Tensor  # (N,), indices into the training split; rows 2i and 2i + 1 are a pair
    infrared_rows: Tensor  # (M,), likewise
    infrared_positions: Tensor  # (M,), the batch position that each infrared image accompanies
    colour_positions: Tensor  # (N - M,), the other positions


class _RowTable:
    """A list of split rows for each identity, concatenated."""

    def __init__(self, row_lists: pl.Series, device: torch.device) -> None:
        counts = row_lists.list.len().cast(pl.Int64)
        self.max_count = min(max(counts), MAX_CANDIDATES)
        self.counts = torch.tensor(counts.to_numpy(), device=device)
        self._starts = self.counts.cumsum(0) - self.counts
        self._rows = torch.tensor(row_lists.explode().drop_nulls().cast(pl.Int64).to_numpy(), device=device)

    def sample_candidates(self, identities: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return rows of `identities`, shaped (P, max_count), and a random key for each: -inf on padding."""
        shape = (len(identities), self.max_count)
        offsets, keys = torch.rand(2, *shape, generator=generator, device=identities.device)
        counts = self.counts[identities, None]
        columns = torch.arange(self.max_count, device=identities.device)
        strata = ((columns + offsets) * counts / self.max_count).long()
        indices = torch.where(counts > self.max_count, strata, columns).minimum(counts - 1)
        return self._rows[self._starts[identities, None] + indices], keys.where(columns < counts, -torch.inf)


class PairSampler:
    """Samples P identities uniformly, and K / 2 pairs of images of each."""

    def __init__(
        self, split: TrainingSplit, settings: TrainConfig, needs: BatchSpec, device: torch.device
    ) -> None:
        is_infrared = pl.col("infrared") & needs.infrared_branch
        row_lists = (
            split.images.with_row_index()
            .group_by("identity")
            .agg(colour=pl.col("index").filter(~is_infrared), infrared=pl.col("index").filter(is_infrared))
            .filter(pl.col("colour").list.len() > 0)
            .sort("identity")
        )
        if len(row_lists) < 2:
            raise CasebenchError(f"{split.root} has colour images of fewer than two training identities.")
        self._colour_table = _RowTable(row_lists["colour"], device)
        self._infrared_table = _RowTable(row_lists["infrared"], device)
        self._cameras = torch.tensor(split.images["camera"].to_numpy(), device=device)
        outfits = torch.tensor(split.outfit_ids.to_numpy(), device=device)
        self._pair_groups = outfits if needs.same_outfit_pairs else torch.zeros_like(outfits)
        max_batch_size = settings.identities_per_batch * settings.instances_per_identity
        self._instance_count = 2 if needs.two_per_identity else settings.instances_per_identity
        self._identity_count = min(max_batch_size // self._instance_count, len(row_lists))

    def sample_rows(self, generator: torch.Generator) -> SampledRows:
        keys = torch.rand(len(self._colour_table.counts), generator=generator, device=generator.device)
        identities = keys.topk(self._identity_count).indices
        rows = self._sample_pairs(identities, generator).flatten()
        positions = torch.arange(len(rows), device=rows.device)
        if not self._infrared_table.max_count:
            return SampledRows(rows, positions[:0], positions[:0], positions)

        # An identity may have no infrared image, so only this branch has data-dependent shapes.
        has_infrared = self._infrared_table.counts[identities] > 0
        infrared_identities = identities[has_infrared]
        candidates, keys = self._infrared_table.sample_candidates(infrared_identities, generator)
        ranks = (
            positions[: self._instance_count // 2] % self._infrared_table.counts[infrared_identities, None]
        )
        infrared_rows = candidates.gather(1, keys.argsort(1, descending=True).gather(1, ranks))
        # Odd positions only, so that a generator still has grey images to reconstruct.
        is_infrared = has_infrared.repeat_interleave(self._instance_count) & (positions % 2 == 1)
        return SampledRows(rows, infrared_rows.flatten(), positions[is_infrared], positions[~is_infrared])

    def _sample_pairs(self, identities: Tensor, generator: torch.Generator) -> Tensor:
        """Return the rows of each of `identities`, shaped (P, K).

        A pair's second image is preferably, in this order: in the same outfit if that is required, distinct
        from the first, not yet used, and from another camera.
        """
        candidates, keys = self._colour_table.sample_candidates(identities, generator)
        cameras = self._cameras[candidates]
        groups = self._pair_groups[candidates]
        is_unused = torch.ones_like(candidates)
        columns = []
        for _ in range(self._instance_count // 2):
            first = (is_unused + keys).argmax(1, keepdim=True)
            is_unused.scatter_(1, first, 0)
            priority = (
                8 * (groups == groups.gather(1, first))
                + 4 * (candidates != candidates.gather(1, first))
                + 2 * is_unused
                + (cameras != cameras.gather(1, first))
            )
            second = (priority + keys).argmax(1, keepdim=True)
            is_unused.scatter_(1, second, 0)
            columns += [first, second]
        return candidates.gather(1, torch.cat(columns, 1))
