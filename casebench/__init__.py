"""Build and score clothes-changing person re-identification benchmarks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from casebench.core.errors import CasebenchError as CasebenchError
    from casebench.datasets.blind.export import export_blind as export_blind
    from casebench.datasets.dataset import Dataset as Dataset
    from casebench.datasets.exports.api import export_dataset as export_dataset
    from casebench.datasets.loading import load_dataset as load_dataset
    from casebench.inference.api import embed as embed
    from casebench.inference.api import embed_images as embed_images
    from casebench.inference.model_cards import list_models as list_models
    from casebench.inference.onnx_export import export_onnx as export_onnx
    from casebench.methods.registry import list_methods as list_methods
    from casebench.report.challenge import score_challenge as score_challenge
    from casebench.report.publication.api import make_table as make_table
    from casebench.scoring.comparisons import compare as compare
    from casebench.scoring.config import Reranking as Reranking
    from casebench.scoring.evaluation import evaluate as evaluate
    from casebench.scoring.in_memory import score_distances as score_distances
    from casebench.scoring.in_memory import score_embeddings as score_embeddings
    from casebench.scoring.results import Result as Result
    from casebench.scoring.submissions.writer import write_embeddings as write_embeddings
    from casebench.studies.audit.api import audit as audit
    from casebench.studies.benchmark.api import benchmark as benchmark
    from casebench.studies.explain.api import explain as explain
    from casebench.studies.probe.api import probe as probe
    from casebench.studies.search.api import search as search
    from casebench.synthesis.div_market.api import make_divmarket as make_divmarket
    from casebench.synthesis.grey import make_grey as make_grey
    from casebench.synthesis.probe.api import make_probe as make_probe
    from casebench.synthesis.smpl_reid.api import render_smpl as render_smpl
    from casebench.synthesis.smpl_reid.in_memory import render_rows as render_rows
    from casebench.synthesis.smpl_reid.in_memory import sample_rows as sample_rows
    from casebench.synthesis.smpl_reid.mesh_export import export_mesh as export_mesh
    from casebench.synthesis.smpl_reid.stream import SmplReidStream as SmplReidStream
    from casebench.synthesis.validation_set import make_validation as make_validation
    from casebench.training.api import train as train
    from casebench.training.pk_sampler import PKSampler as PKSampler
    from casebench.training.recolour_transform import RecolourGarments as RecolourGarments
    from casebench.training.reid_dataset import ReidDataset as ReidDataset

# Loaded on first use, so that scoring never pays for the renderer's imports.
_MODULE_BY_NAME = {
    "CasebenchError": "core.errors",
    "load_dataset": "datasets.loading",
    "Dataset": "datasets.dataset",
    "score_distances": "scoring.in_memory",
    "score_embeddings": "scoring.in_memory",
    "evaluate": "scoring.evaluation",
    "Result": "scoring.results",
    "compare": "scoring.comparisons",
    "Reranking": "scoring.config",
    "write_embeddings": "scoring.submissions.writer",
    "make_table": "report.publication.api",
    "score_challenge": "report.challenge",
    "train": "training.api",
    "list_methods": "methods.registry",
    "benchmark": "studies.benchmark.api",
    "audit": "studies.audit.api",
    "explain": "studies.explain.api",
    "probe": "studies.probe.api",
    "make_probe": "synthesis.probe.api",
    "export_blind": "datasets.blind.export",
    "export_dataset": "datasets.exports.api",
    "embed": "inference.api",
    "embed_images": "inference.api",
    "search": "studies.search.api",
    "list_models": "inference.model_cards",
    "export_onnx": "inference.onnx_export",
    "make_grey": "synthesis.grey",
    "export_mesh": "synthesis.smpl_reid.mesh_export",
    "make_divmarket": "synthesis.div_market.api",
    "render_smpl": "synthesis.smpl_reid.api",
    "sample_rows": "synthesis.smpl_reid.in_memory",
    "render_rows": "synthesis.smpl_reid.in_memory",
    "SmplReidStream": "synthesis.smpl_reid.stream",
    "make_validation": "synthesis.validation_set",
}
# These import torch. They are not in `__all__`, so that `import *` works in the base install.
_TORCH_MODULE_BY_NAME = {
    "PKSampler": "training.pk_sampler",
    "RecolourGarments": "training.recolour_transform",
    "ReidDataset": "training.reid_dataset",
}
__all__ = list(_MODULE_BY_NAME)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        module_name = (_MODULE_BY_NAME | _TORCH_MODULE_BY_NAME).get(name)
        if module_name is None:
            raise AttributeError(f"module 'casebench' has no attribute {name!r}")
        if name in _TORCH_MODULE_BY_NAME:
            import_module("casebench.core.validation").require_extras("torch")
        return getattr(import_module(f"casebench.{module_name}"), name)

    def __dir__() -> list[str]:
        return __all__
