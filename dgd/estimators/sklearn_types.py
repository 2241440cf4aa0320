"""scikit-learn's base classes. The stub beside this file gives them types.

The `dgd` command hands no estimator to scikit-learn, whose import would be a third of a short run.
Its estimators get bases that only list and print their parameters.
"""

import inspect
from typing import Any

import dgd.process

__all__ = ["BaseEstimator", "ClassifierMixin", "MultiOutputMixin", "RegressorMixin"]

if dgd.process.is_command:

    class BaseEstimator:
        def get_params(self) -> dict[str, Any]:
            return {name: getattr(self, name) for name in sorted(_defaults(self))}

        def __repr__(self) -> str:
            given = {name: repr(value) for name, value in self.get_params().items()}
            usual = _defaults(self)
            changed = (f"{k}={v}" for k, v in given.items() if v != repr(usual[k]))
            return f"{type(self).__name__}({', '.join(changed)})"

    class ClassifierMixin: ...

    class MultiOutputMixin: ...

    class RegressorMixin: ...

else:
    from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin


def _defaults(estimator: object) -> dict[str, Any]:
    parameters = inspect.signature(type(estimator)).parameters
    return {name: parameter.default for name, parameter in parameters.items()}
