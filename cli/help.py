"""Keeps Python's types out of the help. Typer has no setting for that.

By default it follows each argument and each switch with a type such as `<list[str]>` or `<bool>`, and wraps
an argument's metavar in further brackets.
"""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


class PlainCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_types(super().get_params(ctx))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Show each argument as its metavar, such as `[NODE]...`."""
        arguments = [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]


class PlainGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_types(super().get_params(ctx))


def _hide_types(parameters: list[Any]) -> list[Any]:
    """A flag that takes a value is left alone, because Typer shows its metavar in place of the type."""
    for parameter in parameters:
        if isinstance(parameter, TyperArgument) or parameter.is_flag:
            parameter.display_type_rich = lambda ctx: None
    return parameters
