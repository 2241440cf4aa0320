"""How an estimator shows in a terminal and in a notebook."""

from typing import Any

from dgd.display import Panel
from dgd.estimators.sklearn_types import BaseEstimator


class PrintedEstimator(BaseEstimator):
    """It shows as its table once it is fitted, and until then as scikit-learn shows it."""

    def _panel(self) -> Panel:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._panel().text() if "_fitted" in vars(self) else repr(self)

    def _repr_html_inner(self) -> str:  # what scikit-learn shows in a notebook
        return self._panel().html() if "_fitted" in vars(self) else super()._repr_html_inner()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._repr_html_inner()}
