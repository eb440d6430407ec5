"""Declaring options, and turning them into a function's keywords. The command line reads the same classes."""

import annotationlib
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import wraps
from typing import Any, dataclass_transform

from histozoo.utils.errors import report_full_disk
from histozoo.utils.threads import limit_threads

# What the docs call each type of option.
TYPE_DESCRIPTIONS = {
    "Mapping[str, object]": "dict",
    "Sequence[str]": "list of str",
    "Sequence[float]": "list of float",
    "Channels": "str or list",
    "Plane": "int or str",
    "Names": "str or list of str",
    "ModelSource": "path, str or Model",
    "SampleSheet": "path or DataFrame",
    "Mask": "str, path or array",
    "MaskClasses": "str or dict",
    "Regions": "path or list of Drawn",
    "Detections": "path, array or DataFrame",
}


def option(
    help: str,
    *,
    flag: str | None = None,
    metavar: str | None = None,
    convert: Callable[[Any], object] | None = None,
    **default: Any,
) -> Any:
    """Declare an option. It is required unless it has a `default` or a `default_factory`.

    With an empty `flag`, it is available only in Python.
    `convert` turns a value other than None into the declared type, and must accept its own result.
    """
    return field(doc=help, metadata={"flag": flag, "metavar": metavar, "convert": convert}, **default)


@dataclass_transform(kw_only_default=True, field_specifiers=(option,))
@dataclass(init=False, repr=False, eq=False)
class Options:
    """The base of option classes. They share one `__init__`: generating each would slow every command by 15 ms."""

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # generating a docstring would double the time of `dataclass`
        dataclass(init=False, repr=False, eq=False, kw_only=True)(cls)

    def __init__(self, **values: object) -> None:
        for option_field in fields(self):
            default = option_field.default
            if option_field.default_factory is not MISSING:
                default = option_field.default_factory()
            value = values.pop(option_field.name, default)
            if value is MISSING:
                raise TypeError(f"{option_field.name} is required.")
            convert = option_field.metadata["convert"]
            if convert and value is not None:
                value = convert(value)
            setattr(self, option_field.name, value)
        if values:
            raise TypeError(f"There is no option {min(values)}.")
        self.__post_init__()

    def __post_init__(self) -> None:
        """Raise for values that are invalid for any data."""


@dataclass(frozen=True)
class Option:
    """The description of one option, for forms and commands."""

    name: str
    type: str
    default: Any
    required: bool
    sentence: str
    """The help text."""
    flag: str
    metavar: str | None


def list_options(options: Any) -> list[Option]:
    """List the options of a class, the required ones first."""
    types = {name: text for base in reversed(options.__mro__) for name, text in _get_type_names(base).items()}

    def describe_field(option_field: Field[Any]) -> Option:
        name = option_field.name
        metadata = option_field.metadata
        flag = f"--{name.replace('_', '-')}" if metadata["flag"] is None else metadata["flag"]
        default = None if option_field.default is MISSING else option_field.default
        is_required = option_field.default is MISSING and option_field.default_factory is MISSING
        return Option(name, types[name], default, is_required, str(option_field.doc), flag, metadata["metavar"])

    return sorted(map(describe_field, fields(options)), key=lambda entry: not entry.required)


def with_options[Result](options: type[Options]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Turn a function's parameter `options` into a named, documented keyword for each field of the class.

    Passing None for a keyword selects its default.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        keywords = list_options(options)
        function_signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
        parameters = [
            parameter.replace(annotation=inspect.Parameter.empty)
            for parameter in function_signature.parameters.values()
            if parameter.name != "options"
        ]
        for keyword in keywords:
            default = inspect.Parameter.empty if keyword.required else keyword.default
            parameters.append(inspect.Parameter(keyword.name, inspect.Parameter.KEYWORD_ONLY, default=default))
        signature = inspect.Signature(parameters)

        @wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def command(*args: object, **kwargs: object) -> Result:
            arguments = signature.bind(*args, **kwargs).arguments
            values = {keyword.name: arguments.pop(keyword.name, None) for keyword in keywords}
            provided_values = {name: value for name, value in values.items() if value is not None}
            with report_full_disk():
                checked_options = options(**provided_values)
                with limit_threads(getattr(checked_options, "workers", None)):
                    return function(**arguments, options=checked_options)

        lines = "".join(
            f"{keyword.name} : {TYPE_DESCRIPTIONS.get(keyword.type, keyword.type)}\n"
            f"{textwrap.indent(keyword.sentence, '    ')}\n"
            for keyword in keywords
        )
        command.__doc__ = (function.__doc__ or "").replace("\nReturns\n", f"{lines}\nReturns\n")
        vars(command).update(__signature__=signature, options=options)
        return command

    return decorate


def _get_type_names(options_class: object) -> dict[str, str]:
    names = annotationlib.get_annotations(options_class, format=annotationlib.Format.STRING)
    return {name: text.removesuffix(" | None") for name, text in names.items()}
