import json
import os
from pathlib import Path

import pytest

import casebench
from casebench.studies.demo import run_demo


def test_demo_scores_near_chance_and_its_suggested_control_scores_high(run_cli):
    result = run_cli("demo")
    assert result.exit_code == 0
    assert "colour histogram" in result.stdout
    (scores,) = json.loads(run_cli("evaluate", "submissions.csv", "--json").stdout)["results"]
    assert scores["queries"] == 600
    assert scores["rank1"] < 0.05

    first_submission = Path("submissions.csv").read_bytes()
    run_cli("render-smpl", "--change", "none", "--out", "control", "--identities", 20)
    control = run_demo("control")
    assert control.results[0].rank1 > 0.4  # so the clothes change is what defeats the histogram
    assert control.submission_path.name == "submissions-2.csv"
    assert Path("submissions.csv").read_bytes() == first_submission
    assert run_demo("control").submission_path == control.submission_path


def test_demo_preserves_existing_paths(run_cli):
    casebench.render_smpl("dataset", identities=2, views=2, poses=2, size=(32, 64))
    Path("submissions.csv").symlink_to("unmounted/submissions.csv")
    Path("submissions-2.csv").mkdir()
    assert run_demo("dataset").submission_path == Path("submissions-3.csv")
    assert Path("submissions.csv").is_symlink()


@pytest.mark.skipif(
    "CASEBENCH_MARKET" not in os.environ, reason="set CASEBENCH_MARKET to Market-1501's directory"
)
def test_demo_scores_real_market1501(run_cli):
    (result,) = run_demo(os.environ["CASEBENCH_MARKET"]).results
    assert result.queries == 3368
    assert 0.1 < result.rank1 < 0.2
