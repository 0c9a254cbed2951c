"""Train CASE-Net and `bot` with equal steps, and print their scores as CSV. Finished runs are reused.

python -m experiments.casenet_vs_bot SMPL_REID MARKET DIV_MARKET --runs runs/results --steps 1000
"""

import argparse
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import polars as pl

import casebench
from casebench.acceleration.device import choose_runtime
from casebench.datasets.dataset import is_junk
from casebench.methods import run_files
from casebench.methods.base import load_method_class
from casebench.methods.run import WEIGHTS_FILE
from casebench.training import visualization
from casebench.training.batch_loader import BatchLoader
from casebench.training.distributed import DistributedContext
from casebench.training.split import build_training_split
from casebench.training.trainer import Trainer
from experiments.common import SCORE_COLUMNS, format_scores

MODALITIES = {False: "RGB", True: "grey"}
# Explicit, so that the stored results do not depend on the presets.
MODEL_OPTIONS = {"backbone": "resnet18.a1_in1k", "size": (64, 128)}


def score_modalities(run, dataset, grey_values):
    """Yield the query modality, the gallery modality and the scores, for each pair of `grey_values`."""
    splits = [dataset.queries, dataset.gallery.remove(is_junk())]
    labels = [rows[label].to_numpy() for label in ("identity", "camera") for rows in splits]
    paths = [dataset.root / path for rows in splits for path in rows["path"]]
    features = {grey: casebench.embed_images(run.folder, paths, grey=grey) for grey in grey_values}
    query_count = len(dataset.queries)
    for grey_query, grey_gallery in product(grey_values, repeat=2):
        query_features = features[grey_query][:query_count]
        gallery_features = features[grey_gallery][query_count:]
        result = casebench.score_embeddings(
            query_features, gallery_features, *labels, metric=run.settings.metric
        )
        yield MODALITIES[grey_query], MODALITIES[grey_gallery], format_scores(result)


def evaluate_generator(run, dataset):
    """Compute on gallery images the generator metrics that a run computes on training images."""
    gallery = dataset.gallery.filter(pl.col("identity") > 0).with_columns(split=pl.lit("train"))
    config = replace(run.settings, weights="random")
    method = load_method_class(config)(config, build_training_split(dataset).label_info)
    trainer = Trainer(method, choose_runtime(), DistributedContext())
    with run_files.open_tensors(run.folder / WEIGHTS_FILE) as tensors:
        trainer.load_state_dict(tensors)
    loader = BatchLoader(build_training_split(replace(dataset, images=gallery)), config, method.needs)
    targets, _, generated = visualization.generate_samples(trainer, loader, batch_count=32)
    return visualization.compute_generator_metrics(targets, generated)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("datasets", nargs=3, type=casebench.load_dataset)
    parser.add_argument("--runs", type=Path, default="runs/results")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    smpl_reid, market, div_market = args.datasets
    print(f"method,trained_on,steps,tested_on,query,gallery,{SCORE_COLUMNS}")
    for train_dataset, method in product((market, smpl_reid), ("casenet", "bot")):
        run_directory = args.runs / f"{method}-{train_dataset.name}"
        run = casebench.train(method, train_dataset, run_directory, steps=args.steps, **MODEL_OPTIONS)
        if run.measures:
            test_metrics = evaluate_generator(run, train_dataset)
            print(train_dataset.name, run.measures, "test:", test_metrics, file=sys.stderr)
        test_datasets = (smpl_reid, div_market, market) if train_dataset is market else (smpl_reid,)
        for test_dataset in test_datasets:
            grey_values = [False, True] if test_dataset is market else [False]
            for row in score_modalities(run, test_dataset, grey_values):
                print(method, train_dataset.name, args.steps, test_dataset.name, *row, sep=",", flush=True)


if __name__ == "__main__":
    main()
