"""Definitions of ops and kernels, as the JSON that the library reads."""

from __future__ import annotations

import codecs
import json
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from opkiln import _core

Rule = int | float | str
Source = str | os.PathLike[str]


class KernelOptions(TypedDict, total=False):
    """What `define` and `add_kernel` take about a kernel, besides its source."""

    threads: Rule
    grid: Rule | Sequence[Rule]
    constants: Mapping[str, Rule | Sequence[Rule]]
    tiles: Mapping[str, str]
    requires: Rule | Sequence[Rule]
    workspace: Rule
    headers: Sequence[os.PathLike[str]] | Mapping[str, str]
    cooperative: bool
    portable: bool
    batch_invariant: bool
    cluster: Rule
    resident_blocks: Rule
    estimate: Rule
    aligned: Mapping[str, Rule]
    any_layout: bool
    scratch: Mapping[str, str]
    launches: Mapping[str, Rule | Sequence[Rule]]


def _source_file(path: os.PathLike[str]) -> dict[str, str]:
    data = _core.read_source(os.fsencode(path))
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8", "replace")
    return {"name": os.fsencode(Path(path).name).decode(errors="replace"), "text": text}


def source_field(role: str, source: Source) -> dict[str, str] | str:
    if isinstance(source, str) and "(" not in source and source.endswith((".cuh", ".cu", ".h")):
        raise _core.ArgumentError(f"{role} is the text {source!r}. For a file, pass a pathlib.Path")
    return _source_file(source) if isinstance(source, os.PathLike) else source


def declaration_fields(path: os.PathLike[str]) -> dict[str, Any]:
    """A .op file, with the sources beside it that it names."""
    file = _source_file(path)
    named = {Path(path).parent / name for name in _core.sources_named_by(*file.values())}
    return {"declaration": file["text"], "files": [_source_file(each) for each in sorted(named)]}


def kernel_fields(source: Source, options: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in options.items() if value is not None}
    fields["source"] = source_field("source", source)
    headers = fields.get("headers", ())
    if isinstance(headers, Mapping):
        fields["headers"] = [{"name": name, "text": text} for name, text in headers.items()]
    else:
        fields["headers"] = [_source_file(path) for path in headers]
    return fields


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value[:1024])  # Any more are past the limit on combinations all the same.
    if hasattr(value, "__index__"):
        return operator.index(value)
    raise _core.ArgumentError(f"a definition holds {value!r}, expected numbers, text and lists")


def to_json(fields: Mapping[str, Any]) -> str:
    given = {name: value for name, value in fields.items() if value is not None}
    return json.dumps(given, default=_plain)
