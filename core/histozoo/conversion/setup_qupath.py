"""The `setup-qupath` command: add histozoo to QuPath's menu."""

from pathlib import Path

from histozoo.options.commands import SetupQupathOptions
from histozoo.options.declaration import with_options
from histozoo.zoo.registry import Registry


@with_options(SetupQupathOptions)
def setup_qupath(options: SetupQupathOptions) -> list[Path]:
    """Install the scripts that run and train models from QuPath's menu. They call this installation of histozoo.

    Parameters
    ----------

    Returns
    -------
    list of paths
        The scripts. One that was edited is never replaced, and raises an error.

    Examples
    --------
    >>> [script.name for script in histozoo.setup_qupath(directory="qupath-user")]
    ['Run_a_model.groovy', 'Train_a_model.groovy']
    """
    install_scripts = Registry().exporters["qupath"].install_scripts
    assert install_scripts
    return install_scripts(Path(options.directory) if options.directory else None)
