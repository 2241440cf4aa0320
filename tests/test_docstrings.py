"""Each public docstring is numpydoc, agrees with its code, and has an example that runs."""

import doctest
import inspect
import re
import subprocess
import sys

import pandas as pd
import pytest
from cases import ESTIMATORS, ROOT
from numpydoc.docscrape import NumpyDocString

import dgd
from dgd.inference.hypotheses import TTest, WaldTest
from dgd.inference.summary import Summary
from dgd.jobs.status import Status

EXPORTED = {name: getattr(dgd, name) for name in dgd.__all__}
RESULTS = {kind.__name__: kind for kind in (Summary, TTest, WaldTest)}
START_CLUSTERS = "ClusterError", "Job", "local_cluster", "submit"
INTERNAL = "For dgd's own use."


def members(kind, test):
    """Yield the public members that dgd defines, less those that say they are internal."""
    for name, member in inspect.getmembers(kind, test):
        code = getattr(member, "fget", member)
        is_own = not name.startswith("_") and (getattr(code, "__module__", "") or "")[:4] == "dgd."
        if is_own and INTERNAL not in (inspect.getdoc(member) or ""):
            yield name, member


def properties(kind):
    return {name for name, _ in members(kind, lambda member: isinstance(member, property))}


METHODS = {
    method.__qualname__: method
    for kind in (*EXPORTED.values(), Summary)
    if inspect.isclass(kind)
    for _, method in members(kind, inspect.isroutine)
}
CALLABLES = EXPORTED | METHODS


def parsed(subject):
    """Parse a docstring. numpydoc raises for a section that stands twice."""
    text = inspect.getdoc(subject)
    assert not re.search(r"^(Args|Attributes|Returns|Raises|Examples):", text, re.MULTILINE)
    found = NumpyDocString(text)
    assert "".join(found["Summary"])
    for section in "Parameters", "Attributes", "Returns", "Yields", "Raises":
        assert all(entry.type and entry.desc for entry in found[section]), section
    return found


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLABLES)
def test_the_parameters_and_the_result_are_those_of_the_signature(name):
    subject = CALLABLES[name]
    found = parsed(subject)
    code = subject.__init__ if inspect.isclass(subject) else subject
    if inspect.ismethoddescriptor(code):  # an error that takes Python's own arguments
        assert not found["Parameters"]
        return
    signature = inspect.signature(code)
    expected = [
        (each.name, "" if each.default is each.empty else repr(each.default).replace("'", '"'))
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    assert [(p.name, p.type.partition(", default=")[2]) for p in found["Parameters"]] == expected
    assert bool(found["Returns"] or found["Yields"]) == (signature.return_annotation is not None)


def fitted(name):
    rows = pd.DataFrame({"x": range(6), "shop": 1})
    if name == "PerGroup":
        return dgd.PerGroup(dgd.Ridge(), by="shop").fit(rows, [1, 2, 1, 2, 2, 2])
    return EXPORTED[name]().fit(rows[["x"]], [1, 2, 1, 2, 2, 2])


@pytest.mark.parametrize("name", [*ESTIMATORS, "PerGroup", "StandardScaler"])
def test_the_attributes_are_those_of_a_fit(name):
    estimator = fitted(name)
    names = {*vars(estimator), *properties(type(estimator))}
    expected = [each for each in names if each.endswith("_") and not each.startswith("_")]
    assert sorted(each.name for each in parsed(type(estimator))["Attributes"]) == sorted(expected)


@pytest.mark.parametrize("kind", [dgd.Dataset, dgd.Job, Status, Summary, WaldTest])
def test_the_attributes_of_other_classes_exist_and_include_each_property(kind):
    described = {each.name for each in parsed(kind)["Attributes"]}
    assert properties(kind) <= described <= {*dir(kind), *inspect.get_annotations(kind)}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in START_CLUSTERS else [])
        for name in EXPORTED | RESULTS
    ],
)
def test_each_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subject, runner = (
        (EXPORTED | RESULTS)[name],
        doctest.DocTestRunner(optionflags=doctest.ELLIPSIS),
    )
    assert parsed(subject)["Examples"]
    for test in doctest.DocTestFinder().find(subject, name):
        runner.run(test)
    assert runner.tries
    assert not runner.failures


@pytest.mark.slow
def test_the_estimators_load_without_docstrings():
    command = [sys.executable, "-OO", "-B", "-c", "import dgd; print(dgd.RidgeCV(cv=3))"]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "RidgeCV(cv=3)\n"
