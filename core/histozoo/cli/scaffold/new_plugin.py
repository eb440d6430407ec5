"""`new_plugin`: generate a plugin package from templates."""

import re
import tempfile
from pathlib import Path
from string import Template

from histozoo.contract.components import CONTRACT_VERSION
from histozoo.conversion.export import copy_files
from histozoo.model.readme import format_model_readme
from histozoo.model.scrubbing import save_scrubbed_copy
from histozoo.options.commands import ModelSource, NewPluginOptions
from histozoo.options.declaration import with_options
from histozoo.utils.errors import UsageError
from histozoo.utils.files import StrPath
from histozoo.utils.provenance import get_histozoo_version
from histozoo.zoo.loading import load
from histozoo.zoo.registry import Registry

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
PLUGIN_KINDS = ("method", "dense", "detector", "aggregator", "model")
TARGET_BY_TEMPLATE = {
    "pyproject.toml.in": "pyproject.toml",
    "$kind/README.md.in": "README.md",
    "$kind/plugin.py.in": "src/$module/__init__.py",
    "$kind/test_plugin.py.in": "tests/test_$module.py",
}


@with_options(NewPluginOptions)
def new_plugin(name: str, output: StrPath, options: NewPluginOptions) -> list[Path]:
    """Create a plugin package with a small working component or a trained model, a README and tests.

    Parameters
    ----------
    name : str
        The name of the component, such as "my-method". A model's has the form "lab.model", or else its method is
        put in front of it.
    output : path
        The directory for the new package.

    Returns
    -------
    list of paths
        The files that were written.

    Examples
    --------
    >>> [file.name for file in histozoo.new_plugin("my-method", "my-method")]
    ['README.md', 'pyproject.toml', '__init__.py', 'test_histozoo_my_method.py']
    """
    if options.kind not in PLUGIN_KINDS:
        raise UsageError(f"--kind takes {', '.join(PLUGIN_KINDS)}, not '{options.kind}'.")
    separator = r"[-_.]" if options.model else r"[-_]"
    if not re.fullmatch(rf"[A-Za-z][A-Za-z0-9]*({separator}[A-Za-z0-9]+)*", name) or len(name) > 40:
        raise UsageError(
            f"'{name}' is not a valid plugin name. Use up to 40 letters, digits and hyphens, as in my-method."
        )
    words = re.split(separator, name.lower())
    distribution = "-".join(["histozoo", *words])
    registry = Registry(quiet=True)
    for index in registry.component_indexes:
        if provider := index.providers.get(name) or index.providers.get("-".join(words)):
            raise UsageError(f"{provider} already provides the {index.category} '{name}'. Choose another name.")
    module = "_".join(["histozoo", *words])
    substitutions: dict[str, object] = {
        "name": name,
        "kind": options.kind,
        "distribution": distribution,
        "module": module,
        "Name": "".join(map(str.capitalize, words)),
        "contract": CONTRACT_VERSION,
        "version": get_histozoo_version(),
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.model:
            substitutions |= _add_model(options.model, name, Path(temporary_directory, "src", module), registry)
        for template, target in TARGET_BY_TEMPLATE.items():
            path = Path(temporary_directory, Template(target).substitute(substitutions))
            path.parent.mkdir(parents=True, exist_ok=True)
            source = TEMPLATE_DIRECTORY / Template(template).substitute(substitutions)
            path.write_text(Template(source.read_text("utf-8")).substitute(substitutions), encoding="utf-8")
        return copy_files(Path(temporary_directory), Path(output), options.overwrite)


def _add_model(source: ModelSource, name: str, module_directory: Path, registry: Registry) -> dict[str, str]:
    """Copy the complete model into `module_directory`, so that it needs no other plugin. Return its substitutions."""
    model = load(source)
    model_name = name if "." in name else f"{re.sub(r'[^\w+-]', '-', model.card.method)}.{name}"
    if model_name.lower().endswith(".onnx") or model_name in registry.models.components:
        raise UsageError(f"'{model_name}' is a file name or the name of an installed model. Choose another name.")
    module_directory.mkdir(parents=True)
    card = save_scrubbed_copy(model, module_directory / f"{model_name}.onnx").card
    return {
        "model_name": model_name,
        "readme": format_model_readme(card),
        "summary_literal": repr(card.description or f"Classifies {card.unit}s as {', '.join(card.class_names)}."),
        "class_names_literal": repr(card.class_names),
    }
