"""`dgd info`."""

import json
import os
import re
import shlex
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import dgd
from dgd.cli import options
from dgd.cli.options import add, command, show

if TYPE_CHECKING:
    from dgd.data.suggestion import Suggestion
    from dgd.rows.roles import Roles

_SECRET = re.compile(r"https?://([^/]*@|.*\?)")


def register(commands: Any) -> None:
    parser = command(commands, info)
    add(parser, "data DATA|MODEL", f"a saved model, or {options.DATA}", nargs="+")
    options.add_data(parser)


def info(args: Namespace) -> None:
    """Describe a saved model, or each column of a table and the command that would fit it."""
    name = args.data[0].lower()
    if name.endswith(".npz") or (
        not name.endswith((".zip", ".xlsx")) and zipfile.is_zipfile(args.data[0])
    ):
        show("\n\n".join(str(dgd.load(path)) for path in args.data))
        return
    suggestion = _explain(args)
    if suggestion and suggestion.can_fit:
        words = " ".join(_words(_following(args, suggestion), suggestion.classifies))
        secret = ", with its address in $URL" if any(map(_SECRET.match, args.data)) else ""
        print(f"\nTo fit it{secret}:\n  dgd fit {words}")


def _explain(args: Namespace) -> "Suggestion | None":
    """Print the description, and return how to fit the data."""
    from dgd.data.explanation import explain_files, explain_rows
    from dgd.formats.files.csv_options import ReadOptions
    from dgd.formats.files.listing import find_files
    from dgd.formats.files.svmlight import Svmlight
    from dgd.rows.roles import Roles

    target, read = args.target and [args.target], ReadOptions.of(dict(args.read))
    keep = list(dict.fromkeys(filter(None, [*(args.keep or ()), args.offset])))  # it is no feature
    roles = Roles(target, args.features, args.weight, list(args.categorical or ()), keep)
    is_view = args.dropna or args.dropna_in or args.fillna or args.where is not None
    if not (files := find_files(args.data, None)):
        return _explain_group(args, roles)
    if (read.format or files[0].format()) == "svmlight":
        source = options.open_data(args).unread if is_view else Svmlight(files, read)
        panel, suggestion = explain_rows(source)
        suggestion.roles = roles
    else:
        panel, suggestion = explain_files(files, read, roles)
        if is_view:
            alone = replace(suggestion, dropna=False, fill_means=False, fill_labels={})
            view, _ = explain_rows(options.open_data(_following(args, alone)).unread)
            panel = replace(view, notes=[*view.notes, *panel.notes])
    print(panel.text())
    return suggestion


def _explain_group(args: Namespace, given: "Roles") -> "Suggestion | None":
    from dgd.data.explanation import explain_rows
    from dgd.data.listed_arrays import ListedArrays
    from dgd.data.suggestion import Suggestion
    from dgd.storage.location import Location
    from dgd.storage.staging import recover

    recover(location := Location.of(args.data[0]))
    arrays = ListedArrays(location)
    roles = arrays.completed(given)
    if listed := arrays.panel():
        show(f"{listed.text()}\n")
    try:
        panel, suggestion = explain_rows(
            options.open_data(_following(args, Suggestion(roles))).unread
        )
    except dgd.DataError as error:
        if not listed or given.named:
            raise
        show(f"- {error}")
        return None
    print(panel.text())
    if roles.target != given.target and roles.target:
        show(f"\n- The target {roles.target[0]!r} is a guess.")
    return replace(suggestion, roles=roles)


def _following(args: Namespace, suggestion: "Suggestion") -> Namespace:
    """Return the arguments with what is suggested added."""
    roles, references = suggestion.roles, args.categorical or {}
    fills = [(None, "mean")] * suggestion.fill_means + list(suggestion.fill_labels.items())
    chosen = {
        "target": roles.target and roles.target[0],
        "features": roles.features,
        "categorical": {name: references.get(name) for name in roles.categorical},
        "keep": roles.keep,
        "read": [*args.read, *suggestion.read_options.items()],
        "dropna": args.dropna or suggestion.dropna,
        "fillna": list((dict(fills) | dict(args.fillna)).items()),
    }
    return Namespace(**vars(args) | chosen)


def _words(args: Namespace, classifies: bool) -> Iterator[str]:
    """Yield the arguments of `dgd fit`, quoted for a shell."""
    for path in args.data:
        yield '"$URL"' if _SECRET.match(path) else _quoted(f"./{path}" if path[:1] == "-" else path)
    fills = dict(args.fillna)
    everywhere = fills.pop(None, None)
    given = [
        ("target", args.target),
        ("model", "logistic" if classifies else None),
        ("features", options.spelt(dict.fromkeys(args.features or ()))),
        ("categorical", options.spelt(args.categorical, pairs=True)),
        ("weight", args.weight),
        ("offset", args.offset),
        ("keep", options.spelt(dict.fromkeys(args.keep))),
        ("where", args.where),
        ("dropna-in", options.spelt(dict.fromkeys(args.dropna_in or ()))),
        ("fillna", everywhere),
        ("fillna", options.spelt(fills, pairs=True)),
        *(("read", f"{name}={_read_value(value)}") for name, value in args.read),
        ("missing-chunks", "fill" if args.missing_chunks == "fill" else None),
    ]
    for name, value in given:
        if value:  # argparse would take a value such as -x for an option
            yield f"--{name}{'=' if value.startswith('-') else ' '}{_quoted(value)}"
    yield from ["--dropna"] * args.dropna + ["--as-given"] * args.as_given


def _read_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        plain = all(str(each).isalpha() for each in value)
        return ",".join(value) if plain else json.dumps(list(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _quoted(word: str) -> str:
    """Quote a word. Control characters are spelt as in bash and zsh, so none reaches a terminal."""
    if word.isprintable():
        return shlex.quote(word)
    spelt = (
        c
        if c.isprintable() and c not in "'\\!"
        else "".join(map("\\x{:02x}".format, os.fsencode(c)))
        for c in word
    )
    return f"$'{''.join(spelt)}'"
