"""The mutation benchmark's runner, on a checkout of one function."""

import pytest

from benchmarks import mutations
from benchmarks.mutations import Mutation

SOURCE = "def risk():\n    unused = 1\n    return 0.05\n"
TEST = "from drmpc.assurance.toy import risk\n\n\ndef test_risk():\n    assert risk() == 0.05\n"


def test_it_tells_killed_from_survived_and_stale_and_leaves_the_checkout_alone(tmp_path, monkeypatch, capsys):
    files = {
        "drmpc/__init__.py": "",
        "drmpc/assurance/toy.py": SOURCE,
        "tests/assurance/test_toy.py": TEST,
        "tests/studies/test_later.py": TEST,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    changes = {"low": ("0.05", "0.01"), "idle": ("= 1", "= 2"), "stale": ("0.07", "0.01")}
    listed = [Mutation(name, "assurance/toy.py", *texts, "Harm.") for name, texts in changes.items()]
    monkeypatch.setattr(mutations, "CHECKOUT", tmp_path)
    monkeypatch.setattr(mutations, "MUTATIONS", listed)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Plugins are most of pytest's start.

    assert mutations.main([]) == 1
    assert {
        "| low | tests/assurance/test_toy.py::test_risk |",
        "| idle | SURVIVED. Harm. |",
        "stale: '0.07' does not occur exactly once in drmpc/assurance/toy.py",
        "1 of 3 killed.",
    } <= set(capsys.readouterr().out.splitlines())
    assert (tmp_path / "drmpc/assurance/toy.py").read_text() == SOURCE
    assert mutations.main(["low", "--check"]) == 0
    with pytest.raises(SystemExit):
        mutations.main(["lower"])
