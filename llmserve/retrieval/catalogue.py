"""Keeps a version's catalogue and prompt template in step with their files."""

import threading
import time
from pathlib import Path

from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.retrieval.catalogue_file import CATALOGUE, PROMPT_TEMPLATE, read_catalogue
from llmserve.retrieval.item_index import ItemIndex
from llmserve.retrieval.prompt_template import FeatureTemplate
from llmserve.tokenization.vocabulary import Vocabulary

_STILL_SECONDS = 1


class Catalogue:
    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        self.index: ItemIndex | None = None
        self.template: FeatureTemplate | None = None
        self.is_broken = False
        self._folder = folder
        self._vocabulary = vocabulary
        self._seen = self._loaded = self._stamp()
        self._seen_at = 0.0
        self._loader = threading.Thread()
        self._load()

    def reload_if_changed(self) -> None:
        """Starts a reload in a thread, once the files have changed and then stayed the same."""
        if (stamp := self._stamp()) != self._seen:
            self._seen, self._seen_at = stamp, time.monotonic()
        is_still = time.monotonic() - self._seen_at >= _STILL_SECONDS
        if stamp != self._loaded and is_still and not self._loader.is_alive():
            self._loaded = stamp
            self._loader = threading.Thread(target=self._load, daemon=True)
            self._loader.start()

    def _stamp(self) -> list[tuple[int, int, int] | None]:
        return [_stamp_of(self._folder / name) for name in (CATALOGUE, PROMPT_TEMPLATE)]

    def _load(self) -> None:
        name = f"{self._folder.parent.name}, version {self._folder.name}"
        if not (self.index or (self._folder / CATALOGUE).exists()):
            return
        try:
            template = read_template(self._folder / PROMPT_TEMPLATE)
            index = ItemIndex(self._vocabulary, *read_catalogue(self._folder / CATALOGUE))
        except (RepositoryError, ValueError) as error:
            log.error("%s: %s%s", name, error, "; the old catalogue stays" * bool(self.index))
            self.is_broken = True
        else:
            if self.index and self._stamp() != self._loaded:
                return  # The file changed meanwhile, so it will be read again.
            self.index, self.template, self.is_broken = index, template, False
            log.info("%s: its catalogue has %d items", name, len(index))


def read_template(path: Path) -> FeatureTemplate | None:
    try:
        return FeatureTemplate(path.read_text("utf-8-sig")) if path.exists() else None
    except (OSError, ValueError) as error:
        raise RepositoryError(f"{path.name}: {error}") from error


def _stamp_of(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
