"""Rows of a file or a Hub data set, kept on disk by `datasets` and decoded only when asked for."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from envs.base import Row
from envs.start_folder import in_start_folder
from envs.text_files import MAX_ROW_CHARS, SUFFIXES, TABLE_SUFFIXES, read_rows
from verbatim.user_error import UserError, first_line

CACHE_VERSION = 1  # raise it when text files are read differently, so that cached tables are made again
_IMAGE_KEY = re.compile(r"[Ii]mage(s|_url)?['\"]:|['\"]type['\"]: ['\"]image")


class Rows(Sequence[Row]):
    """`source` is a file, or a Hub data set as NAME[:CONFIG[:SPLIT]]. For "eval", SPLIT defaults to "test"."""

    @in_start_folder()
    def __init__(self, source: str, split: str = "train") -> None:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        import datasets

        datasets.disable_progress_bars()
        self.source = source
        path = Path(source)
        self.is_text = path.suffix.lower() in SUFFIXES
        is_parquet = path.suffix.lower() == ".parquet"
        is_file = self.is_text or is_parquet
        if is_file and not path.is_file():
            raise UserError(f"data file {source} does not exist.")
        if not is_file and path.is_file():
            raise UserError(f"{source}: the name must end in one of {', '.join(SUFFIXES)}, .parquet.")
        if self.is_text and next(read_rows(path), None) is None:
            raise UserError(f"{source} has no rows.")

        try:
            if self.is_text:
                self.table = _open_text_file(path)
            elif is_parquet:
                self.table = datasets.Dataset.from_parquet(glob.escape(source))
            else:
                self.table = _open_hub_data_set(source, split)
        except Exception as error:
            cause = error.__cause__ or error  # `datasets` wraps what a reader raises.
            if isinstance(cause, UserError):
                raise cause from None
            hint = "" if is_file else " Give a file, or a Hub data set as NAME[:CONFIG[:SPLIT]]."
            raise UserError(f"cannot load {source}: {first_line(cause)}{hint}") from None
        self._folder = str(path.resolve().parent if is_file else Path.cwd())
        self._stored_images = [] if self.is_text else self._keep_images_stored()

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._decode(self.table[int(index)], index)

    def __iter__(self) -> Iterator[Row]:
        index = 0
        for columns in self.table.iter(batch_size=1000):
            for values in zip(*columns.values(), strict=True):
                record = dict(zip(columns, values, strict=True))
                yield self._decode(record, index)
                index += 1

    def where(self, index: int) -> str:
        """The place of a row, for an error message."""
        number = self.table[index]["number"] if self.is_text else index + 1
        return f"{self.source}, row {number}"

    def with_null_cells(self, row: Row) -> Row:
        """A copy of `row` with None in each column of the file that is null, absent or (in a table) empty in it."""
        filled = dict.fromkeys(self._column_names) | row
        if self.is_text and Path(self.source).suffix.lower() in TABLE_SUFFIXES:
            return {name: None if cell == "" else cell for name, cell in filled.items()}
        return filled

    @cached_property
    def _column_names(self) -> list[str]:
        """Rows of JSON need not have the same keys, so finding them all takes one pass over the file."""
        if not self.is_text:
            return self.table.column_names
        names: Row = {}
        for row in self:
            names.update(dict.fromkeys(row))
        return list(names)

    def _decode(self, record: Row, index: int) -> Row:
        images = {name: record.pop(name) for name in self._stored_images}
        text = record["json"] if self.is_text else str(record)
        if len(text) > MAX_ROW_CHARS:
            raise UserError(f"{self.where(index)}: over the limit of {MAX_ROW_CHARS:,} characters.")
        row = json.loads(text) if self.is_text else _without_nulls(record)
        if images or _IMAGE_KEY.search(text):
            from envs.image_rows import with_folder, with_stored_images

            return with_folder(row | with_stored_images(_without_nulls(images)), self._folder)
        return row

    def _keep_images_stored(self) -> list[str]:
        """The columns of images. `datasets` would decode each whole, before its size can be checked."""
        import datasets

        names = []
        for name, feature in self.table.features.items():
            if isinstance(feature, datasets.Image):
                self.table = self.table.cast_column(name, datasets.Image(decode=False))
                names.append(name)
            elif isinstance(getattr(feature, "feature", None), datasets.Image):
                self.table = self.table.cast_column(name, datasets.List(datasets.Image(decode=False)))
                names.append(name)
        return names


def _open_text_file(path: Path) -> Any:
    import datasets

    status = path.stat()
    version = (CACHE_VERSION, str(path.resolve()), status.st_mtime_ns, status.st_size)
    return datasets.Dataset.from_generator(_records, gen_kwargs={"path": path, "version": version})


def _open_hub_data_set(source: str, split: str) -> Any:
    import datasets

    name, _, rest = source.partition(":")
    config, _, rest = rest.partition(":")
    named_split = rest.partition(":")[0]
    usual_split = "test" if split == "eval" else split
    return datasets.load_dataset(name, config or None, split=named_split or usual_split)


def _records(path: Path, version: tuple[Any, ...]) -> Iterator[Row]:
    """Each row is stored as JSON text, so that Arrow guesses no types. `version` is only for the cache key."""
    for number, row in read_rows(path):
        yield {"number": number, "json": json.dumps(row, ensure_ascii=True)}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, with null for those it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
