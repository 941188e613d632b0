"""The demo and the scripts in examples/ run and print the expected results."""

import re
import runpy
import sys

import cvxpy as cp
import pytest

from tests.support.marks import import_flax_or_skip, make_exhaustive_case, make_slow_case
from tests.support.paths import PROJECT_DIRECTORY


@pytest.mark.parametrize(
    ("script", "arguments", "expected_output"),
    [
        (
            "jaxgd/__main__.py",
            ["--plot", "plot.png"],
            r"theorem +\d+.* 0\.361\d+ .*\ndefault +\d+.* 0\.3611\d+ .*e-0[67]",
        ),
        make_slow_case("examples/deblur.py", ["plot.png"], r"gap 0\.0(0|10).* 0\.078 before, 0\.02"),
        make_exhaustive_case("examples/shortest_paths.py", ["plot.png"], r"4\.\d% after least squares, 1\.\d% after"),
        make_exhaustive_case("examples/swing_up.py", ["plot.png"], r"True; effort 1\.\d+; .*e-0[5-9]"),
        make_slow_case("examples/breast_cancer.py", [], r"default +\d+.* 0\.1301\d+ .*e-0[67]"),
        make_slow_case("examples/constrained_network.py", [], r"accuracy: 0\.(9|8[89]).*(\n.*True){3}"),
        make_slow_case("examples/adversarial_digits.py", [], r"accuracy 0\.9.*(\n.*accuracy 0\.[0-4].*){2}"),
        make_slow_case("examples/tune_lasso.py", [], r"loss 0\.57(.*\n)+.*loss 0\.50"),
        make_exhaustive_case("examples/efficient_frontier.py", ["plot.png"], "200 of 200 converged"),
        pytest.param(
            "examples/spectral_image.py",
            ["plot.png"],
            r"4096 of 4096 fits converged(\n\w+: 6[5-9]% .*){4}",
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=lambda value: value if str(value).endswith(".py") else "",
)
def test_example_prints_expected_output(script, arguments, expected_output, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(PROJECT_DIRECTORY / script), run_name="__main__")
    assert re.search(expected_output, capsys.readouterr().out)
    assert (tmp_path / "plot.png").exists() == bool(arguments)


@pytest.mark.slow
def test_fair_classifier_example_meets_its_parity_bound(tmp_path, monkeypatch, capsys):
    import_flax_or_skip("linen")
    monkeypatch.setattr(sys, "argv", ["fair_classifier.py", str(tmp_path / "plot.png")])
    runpy.run_path(str(PROJECT_DIRECTORY / "examples/fair_classifier.py"), run_name="__main__")
    unconstrained_gap, constrained_gap = map(float, re.findall(r"gap (\S+)", capsys.readouterr().out))
    assert unconstrained_gap > 0.1
    assert abs(constrained_gap - 0.03) < 0.003
    assert (tmp_path / "plot.png").exists()


@pytest.mark.slow
def test_group_dro_example_is_within_one_percent_of_cvxpy():
    example = runpy.run_path(str(PROJECT_DIRECTORY / "examples/group_dro.py"), run_name="__main__")
    kernel = cp.Variable(10)
    scores = example["features"] @ kernel + cp.Variable()
    example_losses = cp.logistic(-cp.multiply(example["labels"], scores))
    losses = [cp.mean(example_losses[example["groups"] == group]) for group in range(4)]
    objective = cp.max(cp.hstack(losses)) + example["RIDGE"] / 2 * cp.sum_squares(kernel)
    optimum = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    assert example["STEP_COUNT"] == 2000
    assert 0.999 * optimum <= example["worst_loss"] <= 1.01 * optimum
