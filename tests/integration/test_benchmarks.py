"""The command line of the benchmark harness."""

import re
import sys


def test_benchmark_harness_reports_results_and_skips_missing_peer(tmp_path, monkeypatch, capsys):
    from benchmarks.__main__ import main

    monkeypatch.setitem(sys.modules, "jaxopt.projection", None)
    json_path = tmp_path / "figures.json"
    plot_path = tmp_path / "ratios.png"
    options = ["simplex 100$", "--jobs", "0", "--seconds", "0", "--json", str(json_path), "--plot", str(plot_path)]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *options])
    assert not main()
    assert re.search(r"x the fastest peer(.*\n)+.*jaxopt +skipped", capsys.readouterr().out)
    assert json_path.stat().st_size > 0
    assert plot_path.stat().st_size > 0


def test_benchmark_harness_reports_and_saves_timeout(tmp_path, monkeypatch, capsys):
    from benchmarks.__main__ import main

    json_path = tmp_path / "figures.json"
    options = ["first call", "--quick", "--jobs", "2", "--limit", "0.01", "--json", str(json_path)]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *options])
    assert main()
    assert capsys.readouterr().out.count("FAILED to prepare: timeout") == 2
    assert json_path.read_text().count("timeout") == 2
