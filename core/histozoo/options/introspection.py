"""Introspection of a command's options, for programs that build a form from them."""

from collections.abc import Callable

from histozoo.options import commands
from histozoo.options.declaration import Option, list_options


def options_of(function: Callable[..., object] | str) -> dict[str, Option]:
    """Describe the keyword arguments of a histozoo command, for example to build a form.

    Parameters
    ----------
    function : callable or str
        A command such as `histozoo.train`, or its name. The name is faster, since the command is then not imported.

    Returns
    -------
    dict
        For each keyword its `type`, `default`, `sentence` and command-line `flag`, and whether it is `required`.

    Examples
    --------
    >>> histozoo.options_of("infer")["mask"].default
    'auto'
    """
    if isinstance(function, str):
        options_class = getattr(commands, f"{function.title().replace('_', '').replace('-', '')}Options")
    else:
        options_class = vars(function)["options"]
    return {option.name: option for option in list_options(options_class)}
