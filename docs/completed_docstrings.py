"""Shows the site the estimators' docstrings as `help` has them, with their shared entries."""

import inspect
import re
from pkgutil import resolve_name

import griffe


class CompletedDocstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if not obj.docstring:
            return
        text = obj.docstring.value
        if obj.path.startswith("dgd.estimators.") and (obj.is_class or obj.is_function):
            text = inspect.getdoc(resolve_name(obj.path))
        # griffe takes the first of {a, b} for the default, and "array-like" for a subtraction.
        text = re.sub(r" : \{(.*)\}", lambda found: " : " + found[1].replace(", ", " | "), text)
        obj.docstring.value = text.replace("array-like", "array_like")
