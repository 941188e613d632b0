"""On realistic regressions, `minimize` never converges falsely and never returns a gap below the error."""

import pytest

from tests.support import sweep

# A group is (size, bits, term, loss). Its cases differ only in the dataset, and so share a compiled program.
SMALL_GROUPS = sorted({case[:4] for case in sweep.list_cases(11) + sweep.list_cases(40, stride=7)})
LARGE_GROUPS = [
    (1030, 32, "free", "squares"),
    (1030, 32, "free", "logistic"),
    (1030, 64, "free", "huber"),
    (1030, 32, "box", "squares"),
]
QUICK_GROUPS = [(11, 32, "box", "squares"), (11, 32, "l1", "absolute"), (11, 64, "plane", "huber")]
SLOW_GROUPS = [
    *SMALL_GROUPS[::47],  # The stride is coprime to the numbers of losses and of terms.
    (11, 32, "plane", "minimax"),  # The hyperplane's two normals can cancel.
]
LARGE_DATASETS = ("timestamps", "uncentred")  # Clarabel needs half a minute for each.


def make_group_case(group):
    case_id = "/".join(map(str, group))
    if group in QUICK_GROUPS:
        return pytest.param(group, id=case_id)
    return pytest.param(group, id=case_id, marks=pytest.mark.slow if group in SLOW_GROUPS else pytest.mark.exhaustive)


@pytest.mark.parametrize("group", [make_group_case(group) for group in SMALL_GROUPS + LARGE_GROUPS])
def test_minimize_matches_clarabel_or_reports_failure(group):
    datasets = LARGE_DATASETS if group in LARGE_GROUPS else sweep.DATASETS
    outcomes = {dataset: sweep.run_case(sweep.SweepCase(*group, dataset)) for dataset in datasets}
    verdicts = [outcome.verdict for outcome in outcomes.values()]
    assert sweep.FALSE_SUCCESS not in verdicts, outcomes
    assert sweep.GAP_BELOW_ERROR not in verdicts, outcomes

    # In float32 a reported failure is acceptable, but must be rare.
    _, bits, _, _ = group
    max_failure_count = 1 if bits == 32 else 0
    assert len(datasets) - verdicts.count(sweep.CORRECT) <= max_failure_count, outcomes
