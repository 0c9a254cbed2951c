"""Test whether body shape can be learned, under `render-smpl --change all`. Prints three CSV tables.

    python -m experiments.body_shape [--parts oracle framing training] [--framings fitted metric]

oracle:   matches the true body measurements, with and without absolute scale, at several noise levels.
framing:  the error of a linear estimate of stature from the image rows of the person's head and feet.
training: trains casenet-plus on many identities, for each framing. Finished datasets and runs are reused.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

import casebench
from casebench.people.body import Body, sum_joint_weights
from casebench.people.makehuman import MakeHumanBodySource
from casebench.people.skeleton import ANKLE, ARM_JOINTS, ELBOW, HIP, KNEE, NECK, SHOULDER, WRIST
from casebench.render.camera import project_vertices
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.scenes import build_scenes
from casebench.synthesis.smpl_reid.sources import AssetPaths, open_local_sources
from experiments.common import SCORE_COLUMNS, evaluate_run, format_scores

PARTS = ("oracle", "framing", "training")
FRAMINGS = {"fitted": {}, "metric": {"frame_height": 2, "margin": 0.05, "shift_y": 0}}
TEST_CONFIG = {"change": "all", "train_identities": 0}
TRAIN_CONFIG = {"change": "all", "test_identities": 0, "poses": 2, "train_outfits": 6, "phase": "0:1"}
NOISE_LEVELS = (0, 0.01, 0.02, 0.04)  # standard deviations, in metres; a pixel is about 0.008
MEAN_STATURE = 1.7  # metres
SLICE_HEIGHTS = (0.2, 0.38, 0.52, 0.61, 0.72)  # in statures: calf, thigh, hips, waist and chest
COVARIANCE_IDENTITY_COUNT = 200


def measure_body(body: Body) -> np.ndarray:
    """Return 17 lengths in metres: stature, six from the skeleton, and the width and depth of each slice."""
    x, y, z = body.vertices.T
    stature = np.ptp(y)
    joint_pairs = [SHOULDER, (SHOULDER[0], ELBOW[0]), (ELBOW[0], WRIST[0])]
    joint_pairs += [(HIP[0], KNEE[0]), (KNEE[0], ANKLE[0]), (HIP[0], NECK)]
    lengths = [stature, *(np.linalg.norm(body.joints[a] - body.joints[b]) for a, b in joint_pairs)]
    is_arm = sum_joint_weights(body.weights, *ARM_JOINTS) > 0.2
    for height in SLICE_HEIGHTS:
        is_selected = ~is_arm & (np.abs(y / stature - height) < 0.02)
        if height < 0.45:
            is_selected &= x > 0  # one leg
        lengths += [np.ptp(x[is_selected]), np.ptp(z[is_selected])]
    return np.array(lengths, float)


def measure_identities(table: pl.DataFrame) -> np.ndarray:
    """Return the measurements of each identity of `table`, in ascending order."""
    source = MakeHumanBodySource()
    rows = table.unique("identity").sort("identity").to_dicts()
    return np.array([measure_body(source.build_body(row)) for row in rows])


def print_oracle_scores() -> None:
    table = casebench.sample_rows(TEST_CONFIG)
    train_table = casebench.sample_rows(TRAIN_CONFIG | {"train_identities": COVARIANCE_IDENTITY_COUNT})
    measurements = [measure_identities(train_table), measure_identities(table)]
    cues = {
        "stature alone": [lengths[:, :1] for lengths in measurements],
        "shape without scale": [MEAN_STATURE * lengths[:, 1:] / lengths[:, :1] for lengths in measurements],
        "shape with scale": measurements,
    }
    identities, cameras = table["identity"].to_numpy(), table["camera"].to_numpy()
    is_query = (table["split"] == "query").to_numpy()
    print(f"cue,noise_cm,{SCORE_COLUMNS}")
    for cue, (train_lengths, test_lengths) in cues.items():
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(train_lengths.T)))
        for noise in NOISE_LEVELS:
            lengths = test_lengths[identities - 1]
            lengths += np.random.default_rng(0).normal(0, noise, lengths.shape)
            # Weight each principal axis as the Gaussian likelihood ratio of a match does.
            embeddings = lengths @ axes * np.sqrt(variances / (2 * variances + noise**2))
            arrays = [
                values[mask] for values in (embeddings, identities, cameras) for mask in (is_query, ~is_query)
            ]
            print(cue, f"{100 * noise:g}", format_scores(casebench.score_embeddings(*arrays)), sep=",")


def print_stature_errors(framings: list[str]) -> None:
    config = SmplReidConfig()
    sources = open_local_sources(config, AssetPaths())
    print("framing,stature_std_cm,stature_error_cm")
    for framing in framings:
        table = casebench.sample_rows(TEST_CONFIG | FRAMINGS[framing])
        rows = table.filter(pl.col("pose") == pl.col("identity") % config.poses).to_dicts()
        statures, predictors = [], []
        for scene in build_scenes(rows, config, sources):
            points = project_vertices(
                scene.posed_avatar.posed_mesh.mesh.vertices, scene.camera.projection_matrix
            )
            statures.append(scene.row["stature"])
            predictors.append([points[1].min(), points[1].max(), 1])
        errors = predictors @ np.linalg.lstsq(predictors, statures)[0] - statures
        print(framing, f"{100 * np.std(statures):.1f}", f"{100 * errors.std():.1f}", sep=",")


def print_training_scores(args: argparse.Namespace) -> None:
    print(f"framing,identities,steps,{SCORE_COLUMNS}")
    for framing in args.framings:
        directory = args.out / framing
        train_config = TRAIN_CONFIG | FRAMINGS[framing] | {"train_identities": args.identities}
        for name, config in (("train", train_config), ("test", TEST_CONFIG | FRAMINGS[framing])):
            casebench.render_smpl(directory / name, overrides=config, workers=args.workers)
        run_directory = directory / f"run-{args.steps}"
        # The training identities already change clothes, and their heads change too.
        options = {"preset": "quick", "steps": args.steps, "without": ["repaint", "close-up"]}
        casebench.train("casenet-plus", directory / "train", run_directory, **options)
        scores = format_scores(evaluate_run(run_directory, directory / "test"))
        print(framing, args.identities, args.steps, scores, sep=",", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--framings", nargs="+", choices=FRAMINGS, default=list(FRAMINGS))
    parser.add_argument("--identities", type=int, default=1000, help="for training")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--workers", type=int, help="for rendering")
    parser.add_argument("--out", type=Path, default="runs/body-shape")
    args = parser.parse_args()
    if "oracle" in args.parts:
        print_oracle_scores()
    if "framing" in args.parts:
        print_stature_errors(args.framings)
    if "training" in args.parts:
        print_training_scores(args)


if __name__ == "__main__":
    main()
