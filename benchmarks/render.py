"""Time rendering against a tuned pyrender and an earlier checkout, in one run. Linux only.

    python benchmarks/render.py [--peer-python PATH] [--baseline DIRECTORY] [--repeats 3]

Rates are in images per second of CPU time on one core, and include start-up and file writes.
peers/pyrender_baseline.py lists the peer's requirements.
--baseline adds the default command, and --realism all at the pretrain preset's size, from that checkout.
--large adds two cores and 1,000 identities, in wall time.
--licensed times the SMPL and AMASS path, on the tests' fake model and motion files, and the pyrender backend.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from measure import CASEBENCH, build_default_environment, measure_command
from peers import pyrender_baseline as peer

from casebench import load_dataset
from casebench.core.process_pool import ProcessPool
from casebench.datasets.images import encode_jpeg
from casebench.geometry.mesh import Mesh
from casebench.people.amass.index import index_walks
from casebench.render.backgrounds.base import Background
from casebench.render.camera import Camera, compute_look_at
from casebench.render.lighting import Light
from casebench.render.renderer import Renderer
from casebench.synthesis.smpl_reid.config import PRESETS, SmplReidConfig

MESH_PATH = Path(peer.__file__).with_name("walker.npz")
CORES = sorted(os.sched_getaffinity(0))
CHECKOUT = Path(__file__).resolve().parents[1]

PEER = "pyrender, renderer only"
RENDERER = "casebench, renderer only"
DEFAULT = "default command"
PRETRAIN = "--preset pretrain"
BASELINE_DEFAULT = "baseline: default command"
BASELINE_REALISM = "baseline: --realism all"
BASELINE_LAYOUT = "baseline: the same, pretrain's identities"
REFERENCES = {
    RENDERER: [PEER],
    DEFAULT: [PEER, BASELINE_DEFAULT],
    BASELINE_DEFAULT: [PEER],
    PRETRAIN: [BASELINE_REALISM, BASELINE_LAYOUT],
}


def measure_peer_throughput(python: str) -> tuple[float, float]:
    """Return the peer's images per second of CPU time, and its peak RSS in MB."""
    output = subprocess.check_output(
        [python, peer.__file__, MESH_PATH, "--shadow", "--seconds", "2"], text=True
    )
    rate, peak_mb = re.search(r"([\d.]+) images/s.* (\d+) MB", output).groups()
    return float(rate), float(peak_mb)


def measure_renderer_throughput() -> float:
    """Time the peer's job: normals and one shadow map, then six views over a background, encoded as JPEG."""
    (vertices,), faces, colours = peer.load_mesh(MESH_PATH)
    mesh = Mesh(
        vertices=vertices,
        colours=colours ** (1 / 2.2),
        faces=faces.astype(np.uint32),
        parts=np.zeros(len(faces), np.uint8),
        layers=np.zeros(len(faces), np.uint8),
        double_sided=np.zeros(len(faces), bool),
        uv=np.zeros((len(faces), 3, 2), np.float32),
        texture=np.full((2, 2, 4), 255, np.uint8),
    )
    stature = vertices[:, 1].max()
    distance = 0.55 * stature / np.tan(peer.YFOV / 2)
    focal = peer.HEIGHT / 2 / np.tan(peer.YFOV / 2)
    intrinsics = np.array([[focal, 0, (peer.WIDTH - 1) / 2], [0, focal, (peer.HEIGHT - 1) / 2], [0, 0, 1]])
    cameras = [
        Camera(intrinsics, compute_look_at(azimuth, 15, distance, stature / 2), peer.WIDTH, peer.HEIGHT)
        for azimuth in range(0, 360, 60)
    ]
    background = Background(np.dstack([peer.make_background()] * 2)[..., :4].copy())
    throughputs = []
    os.sched_setaffinity(0, CORES[-1:])
    for _ in range(100):
        start = time.process_time()
        renderer = Renderer(mesh, Light(*peer.SUN, sunshine=0.8))
        for camera in cameras:
            encode_jpeg(renderer.render_image(camera, background))
        throughputs.append(len(cameras) / (time.process_time() - start))
    os.sched_setaffinity(0, CORES)
    return median(throughputs)


class Measurement(NamedTuple):
    cpu_rate: float  # images per second of CPU time
    wall_rate: float
    peak_mb: float  # total RSS of the command's processes


def measure_cli(core_count: int, *args: object, checkout: Path = CHECKOUT) -> Measurement:
    """Run the render-smpl command of `checkout` with `args`, on `core_count` cores."""
    with TemporaryDirectory() as directory:
        start = os.times()
        wall_seconds, peak_mb = measure_command(
            [*CASEBENCH, "render-smpl", "--out", directory, *args],
            stderr=subprocess.DEVNULL,
            cwd=checkout,
            env=build_default_environment() | {"PYTHONPATH": str(checkout)},
            preexec_fn=lambda: os.sched_setaffinity(0, CORES[-core_count:]),
        )
        end = os.times()
        cpu_seconds = end.children_user + end.children_system - start.children_user - start.children_system
        image_count = len(load_dataset(directory).images)
        return Measurement(image_count / cpu_seconds, image_count / wall_seconds, peak_mb)


def list_commands(baseline: Path | None, identity_count: int) -> dict[str, tuple[Path, list]]:
    """Return the checkout and the arguments of each command. `identity_count` is for the pretrain preset."""
    preset = SmplReidConfig(**PRESETS["pretrain"] | {"train_identities": identity_count})
    commands = {DEFAULT: (CHECKOUT, [])}
    if baseline:
        effects = ["--realism", "all", "--size", f"{preset.width}x{preset.height}"]
        paper_identity_count = max(preset.image_count // (SmplReidConfig.views * SmplReidConfig.poses), 2)
        layout = ["--train-identities", identity_count, "--test-identities", 0]
        layout += ["--views", preset.views, "--poses", preset.poses]
        commands |= {
            BASELINE_DEFAULT: (baseline, []),
            BASELINE_REALISM: (baseline, [*effects, "--identities", paper_identity_count]),
            BASELINE_LAYOUT: (baseline, [*effects, *layout]),
        }
    return commands | {PRETRAIN: (CHECKOUT, ["--preset", "pretrain", "--train-identities", identity_count])}


def benchmark_one_core(peer_python: str, commands: dict[str, tuple[Path, list]], repeat_count: int) -> None:
    samples = defaultdict(list)
    for _ in range(repeat_count):
        samples[RENDERER].append((measure_renderer_throughput(), np.nan))
        for label, (checkout, args) in commands.items():
            # The peer runs before every command, so that its median is of the same period.
            samples[PEER].append(measure_peer_throughput(peer_python))
            measurement = measure_cli(1, *args, checkout=checkout)
            samples[label].append((measurement.cpu_rate, measurement.peak_mb))
    medians = {label: np.median(values, axis=0) for label, values in samples.items()}
    for label in (PEER, RENDERER, *commands):
        rate, peak_mb = medians[label]
        references = [reference for reference in REFERENCES.get(label, ()) if reference in medians]
        columns = [f"{label:42} {rate:5.0f} images/s", *([] if np.isnan(peak_mb) else [f"{peak_mb:.0f} MB"])]
        print(*columns, *(f"{rate / medians[name][0]:.2f}x [{name}]" for name in references), sep=", ")
    peer_rates = [rate for rate, _ in samples[PEER]]
    print(f"pyrender's {len(peer_rates)} runs gave {min(peer_rates):.0f} to {max(peer_rates):.0f} images/s.")


def benchmark_scaling() -> None:
    one_core_rate = measure_cli(1).wall_rate
    for label, args in (("two cores", []), ("1,000 identities", ["--identities", 1000, "--seed", 77])):
        _, rate, peak_mb = measure_cli(2, *args)
        print(f"{label:42} {rate:5.0f} images/s, {peak_mb:.0f} MB, {rate / one_core_rate:.2f}x one core")


def benchmark_licensed_assets(directory: Path, repeat_count: int) -> None:
    sys.path.append(str(CHECKOUT / "tests"))
    from helpers import fake_smpl

    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    for gender in ("male", "female"):
        fake_smpl.write_model(directory / "smplh" / gender / "model.npz", "smplh", gender)
    args = ["--smpl", directory / "smplh", "--amass", fake_smpl.write_amass(directory / "amass", 100)]
    uncached = measure_cli(1, *args).cpu_rate
    samples = [(*measure_cli(1), *measure_cli(1, *args)) for _ in range(repeat_count)]
    built_in, _, _, cached, _, peak_mb = np.median(samples, axis=0)
    ratio = cached / built_in
    print(f"SMPL-H and AMASS, one core {cached:4.0f} images/s, {ratio:.2f}x built in, {peak_mb:.0f} MB")
    print(f"  with an empty cache      {uncached:4.0f} images/s")
    _, throughput, peak_mb = measure_cli(2, "--renderer", "pyrender", "--identities", 8)
    print(f"pyrender backend, 2 cores  {throughput:4.0f} images/s, {peak_mb:.0f} MB")

    # Ten seconds at 120 frames per second. The pelvis is stationary in three of the four clips.
    rotations, pelvis = fake_smpl.generate_walk(frame_rate=120.0, duration=10.0)
    clips = [
        fake_smpl.write_clip(directory / f"{index}.npz", rotations, trajectory, frame_rate=120.0)
        for index, trajectory in enumerate([pelvis, *[np.zeros_like(pelvis)] * 3])
    ]
    for file_count in (1000, 10_000):
        amass_directory = directory / str(file_count)
        for index in range(file_count):
            subject_directory = amass_directory / str(index // 20)
            subject_directory.mkdir(parents=True, exist_ok=True)
            (subject_directory / f"{index}_poses.npz").hardlink_to(clips[index % 4])
        for cache_state in ("first", "cached"):
            start = time.perf_counter()
            with ProcessPool(len(CORES), index_walks.__module__) as pool:
                index_walks(amass_directory, pool)
            print(f"index of {file_count:6,} files, {cache_state:6} {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has pyrender")
    parser.add_argument("--baseline", type=Path, metavar="DIRECTORY", help="a checkout of earlier code")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pretrain-identities", type=int, default=PRESETS["pretrain"]["train_identities"])
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--licensed", action="store_true")
    args = parser.parse_args()
    baseline = args.baseline and args.baseline.resolve()
    if baseline and not (baseline / "casebench" / "__main__.py").is_file():
        parser.error(f"--baseline {args.baseline} contains no casebench package.")
    for checkout in filter(None, (CHECKOUT, baseline)):  # fills numba's cache
        measure_cli(1, "--identities", 16, "--poses", 2, "--realism", "all", checkout=checkout)
    if args.licensed:
        with TemporaryDirectory() as directory:
            benchmark_licensed_assets(Path(directory), args.repeats)
        return
    benchmark_one_core(args.peer_python, list_commands(baseline, args.pretrain_identities), args.repeats)
    if args.large:
        benchmark_scaling()


if __name__ == "__main__":
    main()
