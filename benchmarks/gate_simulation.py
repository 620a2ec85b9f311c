"""Simulate the gate's false failure rate on equal models and its detection rate on regressions."""

import random
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import evalsvc
from api_tests.support.scenes import drop_half_of_class, make_power_law_ground_truth, simulate_model
from api_tests.support.stores import LocalHistory
from benchmarks.harness import start_table

PAIR_COUNT = 500
COMMIT_COUNT = 200
HISTORY_COUNT = 5
RULES = [{"metric": "map", "max_drop": 0.005}, {"metric": "class_ap", "max_drop": 0.02}]
DATASETS = {
    "8 classes": {},
    "long-tailed": {"images": 400, "classes": 60, "objects": 3000, "exponent": 1.3},
}


def simulate_pull_request(seed, **dataset_options):
    """Return whether an equal model fails the gate, and whether a regression is detected.

    The regression removes half of one class's predictions. `dataset_options` configure the dataset.
    """
    document = make_power_law_ground_truth(seed, **dataset_options)
    ground_truth = evalsvc.load_ground_truth(document)
    baseline, candidate = simulate_model(document, 2 * seed), simulate_model(document, 2 * seed + 1)
    equal_gate = evalsvc.compare(ground_truth, baseline, candidate, RULES)
    # The hardest case: the smallest class that has 100 objects.
    large_classes = (each for each in equal_gate.changes.classes if each.objects >= 100)
    target = min(large_classes, key=lambda each: each.objects)
    regressed_gate = evalsvc.compare(
        ground_truth, baseline, drop_half_of_class(candidate, target.id, seed), RULES
    )
    is_detected = any(
        each.verdict == "fail" and each.class_ == target.name for each in regressed_gate.checks
    )
    return not equal_gate, is_detected


def count_failing_commits(seed, **dataset_options):
    """Return the number of gate failures on a branch where each commit retrains an equal model."""
    document = make_power_law_ground_truth(1000 + seed, **dataset_options)
    with TemporaryDirectory() as directory:
        history = LocalHistory(Path(directory), document)
        failure_count = 0
        for commit in range(COMMIT_COUNT):
            predictions = simulate_model(document, f"{seed} {commit}")
            run_id = history.submit_run(predictions, "main", str(commit))
            failure_count += not history.gate_run(run_id, RULES)
    return failure_count


def estimate_lost_class_rates(trial_count=20_000, class_count=60):
    """Return the false failure rate of the lost-class rule per minimum of baseline true positives.

    This is the worst case for the rule: predictions are filtered by score, so a class without true
    positives has no false positives either. Each class has 1 to 9 objects and its own recall.
    """
    rng = random.Random(0)
    failures = Counter()
    for _ in range(trial_count):
        max_lost_count = 0
        for _ in range(class_count):
            object_count = rng.randint(1, 9)
            # Objects differ in difficulty far more than two training runs do.
            recalls = [rng.betavariate(0.5, 0.25) for _ in range(object_count)]
            baseline, candidate = (
                sum(rng.random() < recall for recall in recalls) for _ in range(2)
            )
            max_lost_count = max(max_lost_count, 0 if candidate else baseline)
        failures.update(range(1, max_lost_count + 1))
    return {minimum: failures[minimum] / trial_count for minimum in range(1, 6)}


def main():
    """Print the failure and detection counts per dataset, and the lost-class failure rates."""
    add_row = start_table(
        "Dataset", "Equal pull requests that fail", "Drops detected", "Commits that fail"
    )
    for name, dataset_options in DATASETS.items():
        outcomes = [simulate_pull_request(seed, **dataset_options) for seed in range(PAIR_COUNT)]
        failed_count, detected_count = map(sum, zip(*outcomes, strict=True))
        failing_commit_counts = [
            count_failing_commits(seed, **dataset_options) for seed in range(HISTORY_COUNT)
        ]
        total_suffix = f"of {PAIR_COUNT}"
        add_row(
            name,
            f"{failed_count} {total_suffix}",
            f"{detected_count} {total_suffix}",
            f"{failing_commit_counts} of {COMMIT_COUNT}",
        )
    add_row = start_table("Minimum true positives for a lost class", "Equal pairs that fail")
    for minimum, fraction in estimate_lost_class_rates().items():
        add_row(minimum, f"{fraction:.1%}")


if __name__ == "__main__":
    main()
