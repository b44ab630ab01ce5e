"""Sorting a call's arguments into its arrays and its options."""

import inspect
from collections.abc import Callable
from typing import Any

from ..core.plan import Plan
from ..frontends.libraries import Array
from . import keywords

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Parameters:
    """A planner's parameters. The first few are its `arrays`, and its `tables` may be arrays too."""

    def __init__(self, planner: Callable[..., Plan], arrays: tuple[str, ...], tables: tuple[str, ...]) -> None:
        self.name = planner.__name__
        self.arrays = arrays
        self.tables = tables
        own = inspect.signature(planner).parameters.values()
        self.positional = tuple(each.name for each in own if each.kind is each.POSITIONAL_OR_KEYWORD)
        shown = [each.replace(annotation=Array) if each.name in arrays else each for each in own]
        shown.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Array))
        self.signature = inspect.Signature(shown, return_annotation=Array)
        self._usage = self.name + str(inspect.Signature([each.replace(annotation=each.empty) for each in shown]))

    def sort(self, args: Args, kwargs: Kwargs) -> tuple[dict[str, Array], Kwargs]:
        """Check the arguments against the signature. Give the arrays and the options, each by name."""
        kwargs = keywords.translated(self.name, kwargs) if kwargs else kwargs
        options = {**dict(zip(self.positional, args)), **kwargs}
        if len(options) != len(args) + len(kwargs) or self.arrays[0] not in options:
            raise TypeError(f"{self.name}: the arguments do not match {self._usage}")
        given = {key: options.pop(key) for key in self.arrays if key in options}
        for key in self.tables:
            if options.get(key) is not None and not isinstance(options[key], str):
                given[key] = options.pop(key)
        return given, options

    def split(self, args: Args, kwargs: Kwargs) -> tuple[Args, tuple[Args, Kwargs]]:
        """Quickly give the arrays and all the rest, for a warm call's key. There are no arrays if one is missing."""
        count = len(self.arrays)
        kwargs = dict(kwargs)
        while len(args) < count:
            if self.arrays[len(args)] not in kwargs:
                return (), (args, kwargs)
            args += (kwargs.pop(self.arrays[len(args)]),)
        last = self.positional[-1]
        if len(args) == len(self.positional) and last in self.tables and last not in kwargs:
            args, kwargs[last] = args[:-1], args[-1]
        arrays = args[:count]
        for table in self.tables:
            if hasattr(kwargs.get(table), "shape"):
                arrays, kwargs[table] = (*arrays, kwargs[table]), "array"
        return arrays, (args[count:], kwargs)
