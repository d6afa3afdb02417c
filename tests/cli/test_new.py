import sys

import pytest

import drmpc as dr
from drmpc.cli import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "my plant"


def test_the_new_design_simulates_and_certifies_as_it_is(folder, capsys):
    assert main(["new", str(folder)]) == 0
    design = str(folder / "design.py")
    assert f"drmpc simulate '{design}'" in capsys.readouterr().out
    assert main(["simulate", design, "--episodes", "10", "--set", "compare=true"]) == 0
    assert "more than the allowed 5%" in capsys.readouterr().out.partition("nominal:")[2]
    assert main(["certify", design]) == 0


def test_a_file_of_the_user_is_kept(folder, capsys):
    folder.mkdir()
    (folder / "design.py").write_text("mine")
    assert main(["new", str(folder)]) == 2
    assert "exists already" in capsys.readouterr().err
    assert main(["new", str(folder / "design.py")]) == 2
    assert "is a file, not a folder" in capsys.readouterr().err
    assert [path.read_text() for path in folder.iterdir()] == ["mine"]


def test_the_command_and_the_package_name_one_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.strip() == dr.__version__
