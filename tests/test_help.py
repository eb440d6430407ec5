"""Every public function has a complete docstring, whose example runs."""

import doctest
import inspect
import re
import subprocess
import sys
from annotationlib import Format

import histozoo
import pytest
from histozoo import graph, neural, testing
from histozoo.cli.commands import cli

pytestmark = pytest.mark.slow

PUBLIC_API = {name: getattr(module, name) for module in (histozoo, graph, testing) for name in module.__all__}
PUBLIC_API["fit_network"] = neural.fit_network
FUNCTION_NAMES = [name for name, value in PUBLIC_API.items() if inspect.isfunction(value)]
CLASS_NAMES = ["Monitor", "Model", "Drawn", "Slide", "Study", "ExtractorTransformer", "MethodClassifier"]


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    return histozoo.demo(tmp_path_factory.mktemp("help")).parents[2]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_documents_every_parameter(name):
    function = PUBLIC_API[name]
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    assert re.findall(r"^\*?(\w+) : .+\n    \S", function.__doc__, re.MULTILINE)[: len(parameters)] == list(parameters)
    assert "\nReturns\n" in function.__doc__ or function.__annotations__["return"] is None


@pytest.mark.parametrize("name", FUNCTION_NAMES + CLASS_NAMES)
def test_docstring_example_runs(name, demo_directory, monkeypatch):
    monkeypatch.chdir(demo_directory)
    example = doctest.DocTestParser().get_doctest(PUBLIC_API[name].__doc__, {"histozoo": histozoo}, name, None, 0)
    failure_count, attempt_count = doctest.DocTestRunner(verbose=False).run(example)
    assert (failure_count, bool(attempt_count)) == (0, True)


@pytest.mark.parametrize("name", sorted(set(cli.commands) - {"fetch", "info", "doctor", "view"}))
def test_cli_options_match_function_options(name):
    options = histozoo.options_of(getattr(histozoo, name.replace("-", "_")))
    actual = {parameter.name: parameter.help for parameter in cli.commands[name].params if parameter.name in options}
    expected = {option_name: option.sentence for option_name, option in options.items() if option_name != "monitor"}
    assert actual == expected


def test_unknown_keyword_named_in_error():
    with pytest.raises(TypeError, match="patchsize"):
        histozoo.train("tiles", "model.onnx", method="gd-glcm", patchsize=32)


def test_infer_avoids_heavy_imports(demo_directory):
    code = "import histozoo, sys; histozoo.infer('model.onnx', 'slide.tif', 'again'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=demo_directory, text=True).split()
    assert {"pandas", "scipy", "onnx", "matplotlib", "zarr"} & set(modules) == set()
