"""Completes the estimators' numpydoc docstrings, so that shared text is written once."""

import inspect
import re
import sys
from typing import Any, TypeVar

Documented = TypeVar("Documented")

_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+) : (.*?)(?:, default=.*)?((?:\n    .*)+)", re.MULTILINE)
_ORDER = "Parameters", "Attributes", "Returns", "Raises", "See Also", "Examples"

# For any class or method that has a parameter of this name, and does not describe it.
_SHARED = """
alpha : float
    The strength of the penalty. By default there is none, which `summary` needs.
    scikit-learn's default is 1, which shrinks coefficients however many rows there are.
l1_ratio : float
    The share of the penalty that is L1, from 0 to 1.
standardize : bool
    Whether the penalty is on the coefficients of standardised columns. `coef_` is in the
    data's units either way.
positive : bool
    Whether to keep the coefficients from being negative.
class_weight : dict or "balanced"
    A factor on the weights of each label's rows. "balanced" gives all classes the same total.
X : Dataset, array-like, table or path
    The rows: a `Dataset`; features in any form that `Dataset` takes; or a table or a path that
    `open_dataset` takes.
data : Dataset, table or path
    The rows. Named columns are matched by name.
y : array-like or str
    The target, or the name of its column. A `Dataset` has its own, and a formula names it.
sample_weight : array-like or str
    A weight for each row, or the name of its column. A `Dataset` has its own.
offset : array-like or str
    A number for each row that is added to the linear predictor, or the name of its column. A
    model that is fitted with one needs it for new rows, and looks for it under the same name.
coef_init : array-like or fitted model
    Where a descent starts: numbers shaped as `coef_`, or a model, whose terms are matched by
    name and whose intercept comes along. By default, at zero.
intercept_init : float or array-like
    Where the intercept starts.
checkpoint : str or path
    A file from which a fit that was killed goes on.
path : str or path
    A local path or an fsspec URL.
storage_options : dict
    Passed to fsspec for the file that is written, for credentials and endpoints.
keep : list of str
    Columns to pass through, such as an id. By default, the data's kept ones.
unknown : {"error", "reference", "nan"}
    What a level that the model has not seen does: it raises, adds nothing, or gives NaN. Scores
    take only the first two. By default, as the estimator's own `unknown` says.
missing : {"error", "nan"}
    What a missing value does: it raises, or gives NaN. By default, as the estimator's own
    `missing` says.
by : str or array-like
    The name of any column, or an entry for each row. The result is then a frame with a row for
    each of its values, which are the index.
"""


def documented(subject: Documented) -> Documented:
    """Give a class or a method one entry for each parameter, in the order of its signature.

    An entry comes from its own docstring, else from its nearest base's, else from `_SHARED`. The
    default comes from the signature. A class also gets the attributes of its bases.
    """
    if sys.flags.optimize > 1:  # python -OO keeps no docstrings
        return subject
    own: Any = subject
    lineage = [each for each in getattr(own, "__mro__", [own]) if each.__module__[:4] == "dgd."]
    texts = [_sections(each.__doc__ or "") for each in reversed(lineage)]
    known = _entries(_SHARED, *(text.get("Parameters", "") for text in texts))
    attributes = _entries(*(text.get("Attributes", "") for text in texts))
    parameters = [
        _entry(name, *known[name], parameter.default)
        for name, parameter in inspect.signature(own).parameters.items()
        if name != "self"
    ]
    sections = texts[-1] | {
        "Parameters": "\n".join(parameters),
        "Attributes": "\n".join(_entry(name, *entry) for name, entry in attributes.items()),
    }
    titled = (f"{h}\n{'-' * len(h)}\n{sections[h]}" for h in _ORDER if sections.get(h))
    own.__doc__ = "\n\n".join([sections[""], *titled])
    return subject


def _sections(docstring: str) -> dict[str, str]:
    """Return the text under each heading, and under "" what comes before the first."""
    parts = ["", *(part.strip() for part in _HEADING.split(inspect.cleandoc(docstring)))]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _entries(*sections: str) -> dict[str, tuple[str, str]]:
    """Return each name's type and description. A later section overrides an earlier one."""
    return {name: (kind, text) for each in sections for name, kind, text in _ENTRY.findall(each)}


def _entry(name: str, kind: str, text: str, default: object = inspect.Parameter.empty) -> str:
    if default is not inspect.Parameter.empty:
        kind += f", default={default!r}".replace("'", '"')
    return f"{name} : {kind}{text}"
