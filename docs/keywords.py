"""A Griffe extension that documents each command's keyword parameters, which `with_options` adds at import time."""

import inspect

import griffe
import histozoo


class KeywordParameters(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        if any("with_options" in str(decorator.value) for decorator in func.decorators):
            command = getattr(histozoo, func.name)
            parameters = inspect.signature(command).parameters.values()
            func.docstring.value = command.__doc__
            func.parameters = griffe.Parameters(*map(_to_griffe_parameter, parameters))


def _to_griffe_parameter(parameter):
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(parameter.name, kind=kind, default=default)
