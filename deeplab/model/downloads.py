"""Downloads pretrained weight files, pinned by revision or by hash, unless they are cached."""

import hashlib
import logging
import os
import shutil
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from deeplab.filesystem import create_directory, resolve_path, write_atomically

logger = logging.getLogger(__name__)
TIMEOUT_SECONDS = 30  # for connecting, and for each read


@dataclass(frozen=True)
class HubFile:
    """A repository's model.safetensors on Hugging Face."""

    repository: str
    revision: str

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download

        # With a commit hash as the revision, a cached file is returned without any request.
        return Path(hf_hub_download(self.repository, "model.safetensors", revision=self.revision))


@dataclass(frozen=True)
class UrlFile:
    """A file in Keras's cache. Keras's own download has no timeout and no lock."""

    url: str
    md5: str

    def is_valid(self, path: Path) -> bool:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        return digest.hexdigest() == self.md5

    def download(self) -> Path:
        directory = resolve_path(os.environ.get("KERAS_HOME") or "~/.keras") / "models"
        path = directory / self.url.rpartition("/")[2]
        if path.is_file() and self.is_valid(path):
            return path
        create_directory(directory)
        with FileLock(f"{path}.lock"):
            if path.is_file() and self.is_valid(path):  # another job has just downloaded it
                return path
            logger.info(f"Downloading {self.url}")
            with (
                urllib.request.urlopen(self.url, timeout=TIMEOUT_SECONDS) as response,
                write_atomically(path) as partial_path,
            ):
                with partial_path.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if not self.is_valid(partial_path):
                    raise ValueError("the file is truncated, or its MD5 is not the expected one")
        return path
