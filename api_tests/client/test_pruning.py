import pytest

from api_tests.support.command import run_cli
from api_tests.support.histories import BAD, GOOD


@pytest.fixture
def pruner(client, service, dataset):
    """A function that runs `prune` and returns its exit code and the remaining runs' commits."""

    def run_prune(arguments):
        flags = ["--dataset", dataset, "--url", service.url, *arguments.split()]
        exit_code = run_cli("prune", *flags).exit_code
        return exit_code, "".join(run.commit for run in client.runs(dataset))

    return run_prune


def test_prune_deletes_only_expired_runs(history, pruner):
    for number, branch in enumerate(["dev", "fix", "dev", "release", "release", "dev"]):
        history.submit_run(GOOD, branch, str(number))
    assert pruner("--older-than 0") == (0, "543210")
    assert pruner("--older-than 1 --delete") == (0, "543210")
    assert pruner("--older-than 0 --delete --keep-branch relaese") == (2, "543210")
    assert pruner("--older-than 0 --delete --keep-branch release") == (0, "5431")
    assert pruner("--older-than 0 --delete --keep-branch dev --keep-last 0") == (0, "5")


def test_prune_keeps_tagged_runs_and_baselines(history, client, pruner):
    client.tag(history.submit_and_gate(GOOD, "main", "t").run, "v1")
    history.submit_and_gate(GOOD, "main", "s", model="small")
    history.submit_and_gate(GOOD, "main", "a")
    passing = history.submit_and_gate(GOOD, "main", "b")
    history.submit_and_gate(BAD, "main", "c")
    history.submit_and_gate(GOOD, "main", "a")
    assert pruner("--older-than 0 --delete") == (0, "cbst")
    assert history.submit_and_gate(BAD, "main", "d").baseline == passing.run
    assert pruner("--older-than 0 --delete --keep-last 0") == (0, "bst")
