"""A name for each input, such that no two write to one file, in this run or across runs."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from pillarkit.io.sources import input_name

Source = tuple[str, str | None]  # a full path, and the topic if it is a recording

_FRAME_NUMBER = re.compile(r"_\d{6,}$")


def name_inputs(sources: Sequence[Source], earlier: Mapping[Source, str]) -> list[str]:
    """Files keep their own names if those differ. Otherwise results mirror their folders, and then take suffixes."""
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
    """Some file systems ignore case, and a recording's name stands for those of all its scans."""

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
        self._numbered.update([stem] * numbered)
        return True
