"""Shows the site the estimators' docstrings as `help` has them, with their shared entries."""

import inspect
from pkgutil import resolve_name

import griffe


class CompletedDocstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        is_defined_there = obj.docstring and obj.path.startswith("dgd.estimators.")
        if is_defined_there and (obj.is_class or obj.is_function):
            obj.docstring.value = inspect.getdoc(resolve_name(obj.path))
