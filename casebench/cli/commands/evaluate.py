"""`casebench evaluate`"""

import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from casebench.cli.console import echo
from casebench.cli.options import FILE, PATH
from casebench.cli.output_files import check_report_outputs, report_options, write_report_outputs
from casebench.core.output_paths import check_output_paths
from casebench.scoring.config import (
    AP_TYPES,
    MATRIX_TYPES,
    METRICS,
    TEMPLATE_FORMATS,
    UNMATCHED_POLICIES,
    Reranking,
    ScoringConfig,
)

if TYPE_CHECKING:
    from casebench.datasets.dataset import Dataset


@click.command()
@click.argument("submissions", nargs=-1, type=FILE)
@click.option(
    "--dataset",
    "dataset_path",
    type=PATH,
    help="A dataset's directory, a CSV of path,split,identity,camera, or a blind test's key.  [default: the "
    "dataset under ./data that contains the submission's image names]",
)
@click.option(
    "--protocol",
    multiple=True,
    metavar="NAME",
    help="Such as market, general, same-clothes (sc) or clothes-changing (cc). May be repeated.  [default: "
    "the dataset's published protocols]",
)
@click.option(
    "--no-cameras",
    "ignore_cameras",
    is_flag=True,
    help="Ignore camera labels, so that matches from the query's camera count. The scores are labelled.",
)
@click.option(
    "--metric",
    type=click.Choice(METRICS, case_sensitive=False),
    help="Distance between embeddings.  [default: the one that the file records, else euclidean]",
)
@click.option(
    "--matrix-type",
    type=click.Choice(MATRIX_TYPES, case_sensitive=False),
    help="The values of a matrix whose file does not declare them.  [default: distance, unless clearly not]",
)
@click.option("--names", type=FILE, help="The image names of a .npy submission, one per line.")
@click.option("--ap", type=click.Choice(AP_TYPES), default="step", help="Definition of average precision.")
@click.option(
    "--unmatched", type=click.Choice(UNMATCHED_POLICIES), default="skip", help="For a query with no match."
)
@click.option("--trials", type=FILE, help="SYSU-MM01's rand_perm_cam.mat, for its official trials.")
@click.option(
    "--subtract-camera-mean",
    is_flag=True,
    help="Subtract each camera's mean from its embeddings. The scores are labelled.",
)
@click.option("--rerank", is_flag=True, help="Apply k-reciprocal re-ranking to embeddings.")
@click.option(
    "--rerank-with",
    type=(int, int, float),
    metavar="K1 K2 LAMBDA",
    help="Re-rank with parameters other than 20 6 0.3.",
)
@click.option("--verification", is_flag=True, help="Add verification and open-set identification scores.")
@click.option(
    "--far",
    "false_accept_rates",
    type=float,
    multiple=True,
    metavar="RATE",
    help="Add those scores at this false accept rate. May be repeated.  [default: 0.1, 0.01, 0.001, 0.0001]",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Seed of the intervals and the paired test.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with scores as fractions.")
@click.option("--per-query", type=FILE, help="Write each query's metrics to this CSV.")
@click.option("--cmc", type=FILE, help="Write the whole CMC curves to this CSV.")
@click.option("--roc", type=FILE, help="Add the verification scores, and write the ROC curves to this CSV.")
@report_options
@click.option(
    "--template",
    type=FILE,
    is_flag=False,
    flag_value="template.csv",
    help="Write an example submission for the dataset instead of scoring, by default to template.csv.",
)
@click.option(
    "--form",
    "template_format",
    type=click.Choice(TEMPLATE_FORMATS),
    default="ranking",
    help="Submission format of the template.",
)
@click.option("--force", is_flag=True, help="Replace output files that exist.")
def evaluate(
    submissions: tuple[Path, ...],
    dataset_path: Path | None,
    protocol: tuple[str, ...],
    trials: Path | None,
    rerank: bool,
    rerank_with: tuple[int, int, float] | None,
    verification: bool,
    false_accept_rates: tuple[float, ...],
    as_json: bool,
    per_query: Path | None,
    cmc: Path | None,
    roc: Path | None,
    report: Path | None,
    table: tuple[Path, ...],
    plots: Path | None,
    template: Path | None,
    template_format: str,
    force: bool,
    **options: Any,
) -> None:
    """Score ranked lists, pairs, embeddings or distances (CSV, Parquet, npz, npy or mat).

    Several files, or a `method` column, give one table and a paired test against the first method.
    """
    if bool(template) == bool(submissions):
        raise click.UsageError("Pass either submissions to score, or --template FILE to write an example.")
    has_report_outputs = bool(report or table or plots)
    if template and (has_report_outputs or per_query or cmc or roc):
        raise click.UsageError("--template scores nothing, so there is nothing to report.")

    from casebench.cli.tables import print_results
    from casebench.core.table_writer import check_table_suffix, write_table
    from casebench.datasets.loading import DATA_DIRECTORY, load_dataset
    from casebench.scoring.evaluation import run_evaluation_jobs
    from casebench.scoring.exports import (
        build_cmc_table,
        build_per_query_table,
        build_results_document,
        build_roc_table,
    )

    def check_outputs(datasets: Iterable[Dataset | None]) -> None:
        dataset_files = chain.from_iterable(dataset.list_input_files() for dataset in datasets if dataset)
        check_output_paths(
            files=[template, per_query, cmc, roc, report, *table, plots],
            inputs=chain(submissions, [trials, options["names"]], dataset_files),
            force=force,
        )

    options["rerank"] = Reranking(*rerank_with) if rerank_with else rerank
    options["verification"] = false_accept_rates or verification or bool(roc)
    if template:
        dataset_path = dataset_path or DATA_DIRECTORY
    dataset = None
    if dataset_path:
        dataset = load_dataset(dataset_path, require_camera_column=not options["ignore_cameras"])
    check_outputs([dataset])
    check_report_outputs(report, table, plots, force)
    for path in filter(None, [per_query, cmc, roc]):
        check_table_suffix(path)
    if template and dataset:
        from casebench.scoring.submissions.writer import write_template

        write_template(template, dataset, template_format)
        echo(f"Wrote {click.format_filename(template)}. Replace its random values with your own.")
        return

    if has_report_outputs:
        from casebench.report.scorecards import score_with_datasets

        scorecard_pairs = score_with_datasets(
            submissions, dataset, protocol=protocol, trials=trials, **options
        )
        result_pairs = [(scorecard.result, matched_dataset) for scorecard, matched_dataset in scorecard_pairs]
    else:
        result_pairs = run_evaluation_jobs(
            lambda job: (job.compute_result(), job.dataset),
            submissions,
            dataset,
            protocol,
            trials,
            ScoringConfig(**options),
        )
    if dataset is None:  # the datasets under ./data are known only now
        check_outputs({matched_dataset for _, matched_dataset in result_pairs})
    results = [result for result, _ in result_pairs]
    if as_json:
        echo(json.dumps(build_results_document(results), indent=2, allow_nan=False))
    else:
        print_results(results)
    if per_query:
        write_table(per_query, build_per_query_table(results))
    if cmc:
        write_table(cmc, build_cmc_table(results))
    if roc:
        write_table(roc, build_roc_table(results))
    if has_report_outputs:
        from casebench.report.api import build_boards

        write_report_outputs(build_boards(scorecard_pairs), report, table, plots)
