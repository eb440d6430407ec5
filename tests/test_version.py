"""The version is defined once, and every file that repeats it is consistent with it."""

import tomllib

import histozoo
import yaml
from click.testing import CliRunner
from helpers.data import ROOT
from helpers.models import write_mean_colour_model
from histozoo.cli.commands import cli
from packaging.requirements import Requirement


def test_distributions_use_core_version():
    for path in [ROOT / "pyproject.toml", *ROOT.glob("plugins/*/pyproject.toml")]:
        pyproject = tomllib.loads(path.read_text())
        assert pyproject["project"]["dynamic"] == ["version"]
        assert (path.parent / pyproject["tool"]["hatch"]["version"]["path"]).samefile(
            ROOT / "core/histozoo/__init__.py"
        )
        for requirement in map(Requirement, pyproject["project"]["dependencies"]):
            assert requirement.name != "histozoo" or histozoo.__version__ in requirement.specifier


def test_version_in_citation_cli_and_card(tmp_path):
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == histozoo.__version__
    assert CliRunner().invoke(cli, ["--version"]).output.split()[-1] == histozoo.__version__
    assert histozoo.info(write_mean_colour_model(tmp_path)).histozoo_version == histozoo.__version__
