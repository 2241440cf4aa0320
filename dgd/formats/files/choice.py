"""Which of the files in a folder or an archive hold the table's rows."""

import re
from collections.abc import Callable, Sequence

from dgd.formats.files.file import File, format_of
from dgd.formats.files.walk import is_hidden

TARS = "tar", "tgz", "tbz", "tbz2", "txz"
OTHER_FORMATS = (
    *("xlsx", "xls", "ods", "json", "jsonl", "ndjson", "npz", "npy", "h5", "h5ad", "nc", "pkl"),
    *("orc", "avro", "arrow", "feather", "7z", "rar", *TARS),
)
_NOTES = re.compile(
    r"(read_?me([-_ .].*)?|(licen[cs]e|copying|notice|authors|changelog|citation|manifest|makefile"
    r"|(md5|sha\d+)sums?)(\.txt)?|licen[cs]e-[a-z]+|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|pdf|png|jpe?g|svg|py|r|sh|ipynb|ya?ml|toml|cff|crc|md5|sha\d+|metadata))",
    re.IGNORECASE,
)
_LEFTOVERS = re.compile(
    r".*(~|\.(bak|old|orig|te?mp|partial|crdownload|inprogress|_copying_|(csv|parquet)\.part))",
    re.IGNORECASE,
)
_SERIAL = re.compile(r"[a-z]*\d[a-z\d]*|(?<![a-z])[a-f]{4,}(?![a-z\d])")
_CONTROL = re.compile(rb"[\x00\x04-\x08\x0e-\x19]")
_DELIMITERS = b",;\t|\x01"
_FEW_FILES = 16  # beyond these, one file's content speaks for all whose names differ only in ids


def is_note(file: File) -> bool:
    """Whether the name is that of a README, a licence, a checksum or the like."""
    return (not file.kind or file.suffix == "txt") and bool(_NOTES.fullmatch(file.name))


def choose(files: Sequence[File], named: Sequence[bool]) -> tuple[list[File], list[File]]:
    """Return the files to read, and those that are left out although they may hold rows.

    The `named` ones were asked for. Others are read if their ending or their content fits.
    """
    sure, unsure, left = set[int](), list[int](), list[int]()
    for at, (file, asked) in enumerate(zip(files, named, strict=True)):
        if is_note(file):
            continue
        if asked:
            sure.add(at)
        elif is_hidden(file.name):
            left += [at] if file.name.startswith("_") and file.kind else []
        elif file.kind and file.suffix != "txt":
            sure.add(at)
        elif file.listed_size == 0:
            continue
        elif file.suffix in OTHER_FORMATS or _LEFTOVERS.fullmatch(file.name):
            left.append(at)
        else:
            unsure.append(at)
    if unsure:
        heads = dict(zip(unsure, _heads([files[at] for at in unsure]), strict=True))
        filled = [files[at] for at in sorted(sure) if not files[at].is_empty()]
        fits = _test_of_content(filled, list(heads.values()))
        names = {str(files[at]) for at in sure}
        for at, head in heads.items():
            is_copy = str(files[at]).rpartition(".")[0] in names  # as a.csv.1 is of a.csv
            if head and fits(files[at], head) and not is_copy:
                sure.add(at)
            elif head:
                left.append(at)
    return [files[at] for at in sorted(sure)], [files[at] for at in sorted(left)]


def _heads(files: Sequence[File]) -> list[bytes]:
    """Return the start of each file or, among many, of one with a like name."""
    if len(files) <= _FEW_FILES:
        return [file.head() for file in files]
    known: dict[str, bytes] = {}
    heads = []
    for file in files:
        shape = _SERIAL.sub("#", file.name.lower())
        known[shape] = known.get(shape) or file.head()
        heads.append(known[shape])
    return heads


def _test_of_content(sure: list[File], heads: list[bytes]) -> Callable[[File, bytes], bool]:
    """Return a test of whether a file fits the `sure` ones, or else the best of `heads`."""
    if sure:
        texts = [file for file in sure if file.kind != "parquet"]
        wanted = {"parquet", *(_layout(file.head()) for file in texts[:1])} - {None}
        # Beside other files, a .txt is as likely to describe the columns as to hold more rows.
        return lambda file, head: file.suffix != "txt" and _layout(head) in wanted
    if any(format_of(head) == "parquet" for head in heads):
        return lambda _, head: format_of(head) == "parquet"
    if any(map(_has_columns, heads)):
        return lambda _, head: _has_columns(head)
    return lambda file, head: file.suffix == "txt" or _layout(head) is not None


def _layout(head: bytes) -> str | tuple[int, ...] | None:
    """Return the format, or for CSV the delimiters' counts in its first line. None for others."""
    if (found := format_of(head)) != "csv":
        return found
    is_utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    if (_CONTROL.search(head) and not is_utf16) or head.lstrip().startswith((b"{", b"[", b"<")):
        return None
    return tuple(map(head.partition(b"\n")[0].count, _DELIMITERS))


def _has_columns(head: bytes) -> bool:
    layout = _layout(head)
    return layout == "svmlight" or (layout is not None and any(d in head for d in _DELIMITERS))
