"""`SmplReidStream`."""

import pickle
from itertools import islice

import numpy as np
import pytest

from casebench import CasebenchError
from casebench.synthesis.smpl_reid.in_memory import render_rows, sample_rows

torch = pytest.importorskip("torch", reason='needs pip install ".[torch]"')

from casebench.synthesis.smpl_reid.stream import SmplReidStream  # noqa: E402

CONFIG = {"size": "16x32", "views": 2, "poses": 2, "train_outfits": 2, "seed": 3, "pitch": "0:40"}


def list_identities(stream, sample_count):
    return [sample["identity"] for sample in islice(stream, sample_count)]


def test_stream_yields_the_training_images_of_its_seed():
    samples = list(islice(pickle.loads(pickle.dumps(SmplReidStream(CONFIG))), 8))
    expected = render_rows(sample_rows(CONFIG | {"identities": 4}).filter(split="train"), (16, 32))
    np.testing.assert_array_equal([sample["image"].permute(1, 2, 0).numpy() for sample in samples], expected)
    assert [sample["clothes_id"] for sample in samples] == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_data_loader_workers_yield_the_same_batches_as_one_process():
    stream = SmplReidStream(CONFIG, instances_per_identity=2)
    single_process, two_workers = (
        list(islice(torch.utils.data.DataLoader(stream, batch_size=2, **options), 4))
        for options in ({}, {"num_workers": 2, "multiprocessing_context": "fork"})
    )
    for identity, (actual, expected) in enumerate(zip(two_workers, single_process, strict=True)):
        assert actual["identity"].tolist() == [identity] * 2
        assert actual["camera"].tolist() == [1, 2]
        assert torch.equal(actual["image"], expected["image"])


def test_ranks_and_epochs_share_no_identity(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    identities = []
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        stream = SmplReidStream(CONFIG, instances_per_identity=1)
        for epoch in (0, 1):
            stream.set_epoch(epoch)
            identities += list_identities(stream, 2)
    assert len(set(identities)) == 8


@pytest.mark.parametrize("overrides", [{"pich": 1}, {"sex": "neutral"}, {"test_identities": 5}])
def test_invalid_override_is_rejected_by_the_constructor(overrides):
    with pytest.raises(CasebenchError, match=next(iter(overrides))):
        SmplReidStream(overrides)
