"""Conversion of an `Options` class into click options."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from histozoo.options.declaration import Options, list_options
from histozoo.utils.errors import UsageError

PATH_TYPE = click.Path(path_type=Path)


def _parse_numbers(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter("give numbers separated by commas, such as 0.485,0.456,0.406") from None


def _parse_key_values(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if malformed_pairs := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"write key=value, not '{malformed_pairs[0]}'")
    return {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}


# The arguments of `click.option` for each option type. Other types are passed on as strings.
CLICK_ARGUMENTS_BY_TYPE: dict[str, dict[str, Any]] = {
    "bool": {"is_flag": True},
    "int": {"type": int},
    "float": {"type": float},
    "Sequence[str]": {"callback": lambda _, __, text: None if text is None else text.split(","), "metavar": "A,B,..."},
    "Sequence[float]": {"callback": _parse_numbers, "metavar": "NUMBERS"},
    "Mapping[str, object]": {"multiple": True, "callback": _parse_key_values, "metavar": "KEY=VALUE"},
    **{name: {"type": PATH_TYPE} for name in ("SampleSheet", "Regions", "Detections")},
}


def _format_default(default: object) -> object:
    return ",".join(map(str, default)) if isinstance(default, tuple) else default


def add_options(options_class: type[Options]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds a click option for each field of `options_class` that has a flag."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        # click lists options in the reverse order of decoration.
        for option in reversed(list_options(options_class)):
            if not option.flag:
                continue
            click_arguments: dict[str, Any] = {"metavar": option.metavar}
            if "/" in option.flag:  # a pair of on and off flags, which click would otherwise default to off
                click_arguments["default"] = option.default
            elif option.default:
                click_arguments |= {"default": _format_default(option.default), "show_default": True}
            click_arguments |= CLICK_ARGUMENTS_BY_TYPE.get(option.type, {})
            add_option = click.option(
                option.flag, option.name, required=option.required, help=option.sentence, **click_arguments
            )
            command = add_option(command)
        return command

    return decorate


def parse_options(function: Callable[..., object], text: str) -> dict[str, Any]:
    """Convert command-line options to the keywords of a histozoo command, for a form with a text field.

    Parameters
    ----------
    function : callable
        A command such as `histozoo.infer`.
    text : str
        The options. Quotes enclose a value with spaces. Nothing is expanded, and a backslash is literal.

    Returns
    -------
    dict
        The keywords of only those options that `text` contains.

    Examples
    --------
    >>> histozoo.parse_options(histozoo.infer, "--mpp 0.5 --mask 'my masks'")
    {'mpp': 0.5, 'mask': 'my masks'}
    """
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""
    lexer.commenters = ""
    command = click.command(add_help_option=False)(add_options(vars(function)["options"])(lambda **_: None))
    try:
        context = command.make_context(None, list(lexer))
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None
    except ValueError:
        raise UsageError(f"A quotation mark is not closed in the options: {text}") from None
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
    }


def add_output_option(
    help_text: str, default: str | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    click_arguments: dict[str, Any] = {"default": default, "show_default": True} if default else {"required": True}
    return click.option("-o", "--output", type=PATH_TYPE, help=help_text, **click_arguments)
