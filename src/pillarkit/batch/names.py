"""Naming the results of each input so that no two inputs write to one file, in this job or across jobs."""

import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from pillarkit.batch.journal import Input, Source
from pillarkit.io.sources import input_name

_FINGERPRINT_BYTES = 4096
_FRAME_NUMBER = re.compile(r"_\d{6,}$")


def earlier_names(fingerprints: Mapping[Source, str], earlier: Sequence[Input]) -> dict[Source, str]:
    """Return the name of each earlier input. One that has been moved or copied passes its name to its new place.

    `fingerprints` are those of the present job's inputs.
    """
    names = {each.source: each.name for each in earlier}
    candidates: dict[tuple[str, str | None, str | None], list[Source]] = {}
    for each in earlier:
        if each.source not in fingerprints:
            path, topic = each.source
            candidates.setdefault((Path(path).name, topic, each.fingerprint), []).append(each.source)
    for source, fingerprint in fingerprints.items() if candidates else ():
        if source in names:
            continue
        path, topic = source
        # Journals of release 0.2 have no fingerprints, so there it must be enough that the old file is gone.
        unmarked = candidates.get((Path(path).name, topic, None), [])
        same = candidates.get((Path(path).name, topic, fingerprint)) or [
            old for old in unmarked if not Path(old[0]).exists()
        ]
        if same := [old for old in same if old in names]:
            closest = max(same, key=lambda old: len({*Path(old[0]).parts[-4:]} & {*Path(path).parts[-4:]}))
            names[source] = names.pop(closest)
    return names


def fingerprint_of(path: Path) -> str:
    """Return a cheap checksum of a file: of its size, its start and its end."""
    try:
        with path.open("rb", buffering=0) as file:
            start, size = file.read(_FINGERPRINT_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(size - _FINGERPRINT_BYTES, 0))
            return f"{size}-{zlib.crc32(start + file.read(_FINGERPRINT_BYTES)):08x}"
    except OSError:  # its reader will report this
        return ""


def name_inputs(sources: Sequence[Source], earlier: Mapping[Source, str]) -> list[str]:
    """Name each input after its file. If names clash, add the folders, and then the suffixes."""
    paths = [Path(source) for source, _ in sources]
    names = [input_name(path) for path in paths]
    if len({name.casefold() for name in names}) < len(names):
        root = os.path.commonpath([path.parent for path in paths])
        names = [(path.parent.relative_to(root) / name).as_posix() for path, name in zip(paths, names, strict=True)]
        uses = Counter(name.casefold() for name in names)
        names = [
            name if uses[name.casefold()] == 1 else path.relative_to(root).as_posix()
            for path, name in zip(paths, names, strict=True)
        ]
    taken, known_paths = _Taken(), {source for source, _ in earlier}
    for (_, topic), name in earlier.items():
        taken.claim(name, topic is not None)
    for number, (source, topic) in enumerate(sources):
        name, path = names[number], paths[number]
        if (source, topic) in earlier:
            names[number] = earlier[source, topic]
        elif not taken.claim(name, topic is not None):
            if topic and source in known_paths:
                name += "_" + re.sub(r"\W+", "_", topic).strip("_")
            elif path.parent.name:
                name = f"{path.parent.name}/{name}"
            choices = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
            names[number] = next(choice for choice in choices if taken.claim(choice, topic is not None))
    return names


class _Taken:
    """The names in use. Letter case is ignored, and a recording's name also reserves those of its scans."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._recordings: set[str] = set()
        self._numbered: set[str] = set()

    def claim(self, name: str, recording: bool) -> bool:
        stem, numbered = _FRAME_NUMBER.subn("", name := name.casefold())
        if recording and name not in self._recordings and name not in self._numbered:
            self._recordings.add(name)
            return True
        if recording or name in self._files or (numbered and stem in self._recordings):
            return False
        self._files.add(name)
        if numbered:
            self._numbered.add(stem)
        return True
