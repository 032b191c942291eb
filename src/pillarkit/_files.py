"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import secrets
from pathlib import Path

StrPath = str | os.PathLike[str]


def write_atomically(path: StrPath, content: bytes | str) -> None:
    """Write `content`, text as UTF-8, creating the folder if needed."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
