"""What reading makes of the results of release 0.1.0."""

import json
import shutil

import pytest

from ragen_tasks.report.runs import read_runs
from ragen_tasks.results.lm_eval_output import Results, results_files
from support import ROOT, read_rows, write_rows

RELEASES, TASK = ROOT / "tests/releases", "agentic_rag_mini"


def test_its_transcripts_get_their_kind_tools_and_checks():
    [run] = read_runs([RELEASES / "0.1.0/results"])
    [transcript] = run.tasks[TASK].transcripts
    assert transcript.kind == "agentic_rag" and "summary" in transcript.tools
    [check] = transcript.checks
    assert ([check.wanted], check.met) == (run.tasks[TASK].instances[transcript.instance]["answers"], False)


@pytest.mark.parametrize(("release", "version"), [("0.1.0", 1), ("0.2.0", None)])
def test_a_variant_is_known_to_have_played_the_first_rules(release, version):
    [path] = results_files(RELEASES / release / "results")
    assert Results(path).records[TASK].get("base_version") == version


def test_the_key_in_an_address_is_hidden_in_its_errors(tmp_path):
    [path] = results_files(shutil.copytree(RELEASES / "0.1.0/results", tmp_path / "run"))
    results = json.loads(path.read_text())
    results["config"]["model_args"] = {"base_url": "http://127.0.0.1/v1?key=hunter2hunter2"}
    path.write_text(json.dumps(results))
    [row] = read_rows(samples := Results(path).samples_file(TASK))
    failed = json.loads(row["filtered_resps"][0]) | {"failure": "HTTP 401: hunter2hunter2 is wrong"}
    write_rows(samples, [row | {"filtered_resps": [json.dumps(failed)]}])
    [logged] = Results(path).samples(TASK)
    assert logged.rollouts[0].failure == "HTTP 401: *** is wrong"
