"""Data files and Hub data sets as rows, which `datasets` keeps on disk and which are decoded only when asked for."""

import csv
import glob
import hashlib
import itertools
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from envs.base import Row, is_image_part
from verbatim.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, plain_name
from verbatim.loading import in_start_folder
from verbatim.user_error import UserError, first_line

CACHE_VERSION = 2  # raise it when text files are read differently, so that cached tables are made again
_IMAGE_KEY = re.compile(r"[Ii]mage(s|_url)?['\"]:|['\"]type['\"]: ['\"]image")


class Rows(Sequence[Row]):
    """The rows of a file, or of a Hub data set as NAME[:CONFIG[:SPLIT]]. For "eval", SPLIT defaults to "test"."""

    fingerprint: str  # It changes whenever the source's content does.

    @in_start_folder()
    def __init__(self, source: str, split: str = "train") -> None:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        import datasets

        datasets.disable_progress_bars()
        self.source = source
        path = Path(source)
        self.is_text = path.suffix.lower() in SUFFIXES
        is_file = self.is_text or path.suffix.lower() == ".parquet"
        if is_file and not path.is_file():
            raise UserError(f"data file {source} does not exist.")
        if not is_file and path.is_file():
            raise UserError(f"{source}: the name must end in one of {', '.join(SUFFIXES)}, .parquet.")
        if self.is_text and next(read_rows(path), None) is None:
            raise UserError(f"{source} has no rows.")

        try:
            if is_file:
                self.fingerprint = _file_fingerprint(path)
                self.table = _open_file(path, self.fingerprint)
            else:
                self.table = _open_hub_data_set(source, split)
                self.fingerprint = self.table._fingerprint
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
        """The names of all columns. Rows of JSON need not have the same keys, so this takes a pass over the file."""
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
        if images:
            from verbatim.pictures import with_stored_images

            row |= with_stored_images(_without_nulls(images))
        if images or _IMAGE_KEY.search(text):
            return with_folder(row, self._folder)
        return row

    def _keep_images_stored(self) -> list[str]:
        """Turn off the decoding of image columns, and return their names. A size must be checked before decoding."""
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


def _file_fingerprint(path: Path) -> str:
    """A hash of the file's bytes, and of what decides how they are read."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(f"{CACHE_VERSION}{path.suffix.lower()}".encode())
    return digest.hexdigest()[:32]


def _open_file(path: Path, fingerprint: str) -> Any:
    """The file's table, which is cached under its fingerprint. `datasets` alone would go by the time of the edit."""
    import datasets

    if path.suffix.lower() == ".parquet":
        return datasets.Dataset.from_parquet(glob.escape(str(path)), config_name=fingerprint)
    return datasets.Dataset.from_generator(_records, gen_kwargs={"path": path, "version": fingerprint})


def _open_hub_data_set(source: str, split: str) -> Any:
    import datasets

    name, _, rest = source.partition(":")
    config, _, rest = rest.partition(":")
    named_split = rest.partition(":")[0]
    usual_split = "test" if split == "eval" else split
    return datasets.load_dataset(name, config or None, split=named_split or usual_split)


def _records(path: Path, version: str) -> Iterator[Row]:
    """Each row as JSON text, so that Arrow guesses no types. `version` is only for the cache key."""
    for number, row in read_rows(path):
        yield {"number": number, "json": json.dumps(row, ensure_ascii=True)}


def _without_nulls(value: Any) -> Any:
    """The value without null entries. Arrow gives every object the keys of all the others, with null for its gaps."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


# ---- The paths of a row's images, which are relative to its data file ----


class RowPath(str):
    """A path as a row gives it. It remembers the folder of its data file, which it is relative to."""

    folder = ""


def with_folder(value: Any, folder: str, is_image: bool = False) -> Any:
    """A row, or a part of one, in which the paths of images know `folder`."""
    if isinstance(value, list):
        return [with_folder(item, folder, is_image) for item in value]
    if isinstance(value, dict):
        is_image = is_image or is_image_part(value)
        return {key: with_folder(item, folder, is_image or _names_images(key)) for key, item in value.items()}
    if is_image and isinstance(value, str) and not os.path.isabs(value):
        path = RowPath(value)
        path.folder = folder
        return path
    return value


def _names_images(key: Any) -> bool:
    return str(key).strip().lower() in ("image", "images")


# ---- JSONL, JSON, CSV and TSV files as people save them, read one row at a time ----
#
# Arrow's own readers guess types: "007" becomes 7, and "2024-01-01" a timestamp. These keep what the file says.

MAX_ROW_CHARS = 32_000_000
MAX_JSON_BYTES = 1_000_000_000  # an array has to be parsed whole
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLE_SUFFIXES)

_OPENING_LINES = 200  # A table's layout is worked out from this many lines.
_HEADER_SEARCH_ROWS = 10  # The header is one of this many opening rows.
_MAX_NAME_WORDS = 3  # Under a title, a cell with more words is a sentence and not a column's name.

NumberedRows = Iterator[tuple[int, Any]]


def read_rows(path: Path) -> NumberedRows:
    """Each row with its number: the line that an editor shows, or the place in a JSON array."""
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    rows = _table_rows(path) if is_table else _json_rows(path)
    for number, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{path}, row {number}: expected an object with named columns, found {str(row)[:40]!r}.")
        yield number, row


def _lines(path: Path) -> Iterator[str]:
    limit = MAX_ROW_CHARS
    if path.suffix.lower() == ".json":
        limit = MAX_JSON_BYTES  # A whole array may be on one line.
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))  # Excel saves "Unicode text" as UTF-16, and marks its UTF-8.
    # Bad bytes are let through as surrogates, so that the error below can name their row.
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        for number in itertools.count(1):
            line = file.readline(limit + 1)
            if not line:
                return
            if len(line) > limit:
                raise UserError(f"{path}, row {number}: over the limit of {limit:,} characters.")
            try:
                line.encode()
            except UnicodeEncodeError:
                raise UserError(f"{path}, row {number}: not UTF-8 text. Save the file as UTF-8.") from None
            yield line


def _starts_an_array(path: Path) -> bool:
    for line in _lines(path):
        if line.strip():
            return line.strip().startswith("[")
    return False


def _json_rows(path: Path) -> NumberedRows:
    if path.suffix.lower() == ".json" and _starts_an_array(path):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UserError(f"{path} is a JSON array of over {MAX_JSON_BYTES:,} bytes. Save it as JSONL.")
        array = _parse(path, "".join(_lines(path)), start_line=1)
        yield from enumerate(array, 1)
        return
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield number, _parse(path, line.strip(), start_line=number)


def _parse(path: Path, text: str, start_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, row {start_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "Write one object a line, or a .json file that holds one array of objects."
        ) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, row {start_line}: cannot be read as JSON ({error}).") from None


# ---- Finding a table's delimiter and header, and reading its cells ----


@dataclass
class _Layout:
    delimiter: str
    header_index: int = 0  # how many rows, such as a title, stand above the header
    agreeing_rows: int = 0  # how many opening rows have as many cells as the header


def _count_filled(cells: list[str]) -> int:
    return len([cell for cell in cells if cell.strip()])


def _find_layout(path: Path) -> _Layout:
    """The delimiter and header that split the most opening rows alike. In a tie, the one tried first wins."""
    opening = list(itertools.islice(_lines(path), _OPENING_LINES))
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    best = _Layout(delimiters[0])
    for delimiter in delimiters:
        try:
            rows = list(csv.reader(opening, delimiter=delimiter))
        except csv.Error:
            continue
        rows_of_width = Counter(len(row) for row in rows if _count_filled(row))
        for index, row in enumerate(rows[:_HEADER_SEARCH_ROWS]):
            agreeing_rows = rows_of_width[len(row)]
            if agreeing_rows > best.agreeing_rows and _is_header(row, rows[:index], rows[index + 1 :]):
                best = _Layout(delimiter, index, agreeing_rows)
    return best


def _are_names(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.strip().isidentifier() for cell in cells)


def _is_header(row: list[str], above: list[list[str]], below: list[list[str]]) -> bool:
    """Whether `row` can name the columns, with the rows above it as a title."""
    if _count_filled(row) < 2:
        return False
    if not any(_count_filled(later) for later in below):
        return False

    titles = [earlier for earlier in above if _count_filled(earlier)]
    for title in titles:
        if title[0].strip().lower() in PROMPT_COLUMNS:
            return False  # That is the header, perhaps of one column whose sentences have commas.
        if _are_names(title) and (len(title) > len(row) or not _are_names(row)):
            return False  # That is the header, above rows that leave off their last cells.

    names_follow_a_gap = len(below) > 1 and not _count_filled(below[0]) and _are_names(below[1])
    if names_follow_a_gap and not _are_names(row):
        return False  # This is a title with a comma in it, such as "Exported on Monday, by me".

    has_sentence = any(len(cell.split()) > _MAX_NAME_WORDS for cell in row)
    return not (titles and has_sentence)


def _check_number_format(answer: str, delimiter: str, path: Path, number: int) -> None:
    """Refuse an answer such as (7), 12,5 or 1.200, which a spreadsheet may mean as -7, 12.5 or 1200."""
    where = f"{path}, row {number}"
    if re.fullmatch(r"\([$€£]?\d+(?:(?:,\d{3})*\.\d+)?\)", answer):
        raise UserError(
            f"{where}: a spreadsheet writes a negative number as {answer}. "
            f"Write -{answer[1:-1]} if it is one, and {answer[1:-1]} if not."
        )
    if delimiter == ",":
        return  # Countries with decimal commas separate their cells in other ways.
    found = re.fullmatch(r"[-−+$€£ ]*(\d+)([.,])(\d+)(?:[eE][-+]?\d+)?(?: ?[%€]| [^\d,]{1,12})?", answer)
    if not found:
        return
    whole, separator, rest = found.groups()
    may_be_thousands = len(rest) == 3 and len(whole) <= 3 and not whole.startswith("0")
    if separator == "," and not may_be_thousands:
        raise UserError(
            f"{where}: the comma in {answer} may be a decimal comma. "
            f'Write {whole}.{rest} if it is, and "{whole}, {rest}" for two numbers.'
        )
    if delimiter != ";" or not may_be_thousands:
        return
    if separator == ".":
        raise UserError(
            f"{where}: in a file with semicolons, the point in {answer} may separate thousands. "
            f"Write {whole}{rest} if it does, and {whole}.{rest}0 if not."
        )
    _warn_of_thousands(path)


@cache  # Once for each file is enough.
def _warn_of_thousands(path: Path) -> None:
    warning = f"warning: {path}: an answer such as 1,250 is read as 1250. If it has a decimal comma, write 1.25."
    print(warning, file=sys.stderr)


def _has_split_cell(cells: list[str], header: list[str], answer_places: list[int], layout: _Layout) -> bool:
    """Whether a delimiter without quotes seems to have split a cell, and pushed those after it to the right."""
    if any(cells[len(header) :]):
        return True
    is_too_wide = len(cells) > len(header)
    for place in answer_places:
        pair = cells[place : place + 2]
        is_split_number = len(pair) == 2 and re.match(r"\W*\d{1,3},\d{3}\b", layout.delimiter.join(pair))
        if is_split_number and (is_too_wide or not header[place + 1]):
            return True
    # The empty cell at the end may be a stray delimiter, or the last column's own.
    all_rows_are_padded = layout.agreeing_rows <= 1
    last_may_be_empty = len(header) - 1 not in answer_places and bool(answer_places)
    return is_too_wide and bool(cells[len(header) - 1]) and last_may_be_empty and not all_rows_are_padded


def _trim(cell: str) -> str:
    """The cell without white space around it, unless it has several lines: code must keep its indent."""
    return cell if "\n" in cell else cell.strip()


def _numbered_cells(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it that are not blank, each with the line on which it starts."""
    reader = csv.reader(
        _lines(path), delimiter=layout.delimiter, strict=True, skipinitialspace=layout.delimiter != "\t"
    )
    number = 1
    try:
        for index, raw_cells in enumerate(reader):
            cells = [_trim(cell) for cell in raw_cells]
            if index >= layout.header_index and any(cells):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f'{path}, row {number}: {error}. Quote the whole cell, and double each " inside it.') from None


def _column_names(cells: list[str], where: str) -> list[str]:
    names = [cell.lower() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f'{where}: two columns are named "{name}".')
    return names


def _table_rows(path: Path) -> NumberedRows:
    csv.field_size_limit(MAX_ROW_CHARS)
    layout = _find_layout(path)
    header: list[str] = []
    for number, cells in _numbered_cells(path, layout):
        where = f"{path}, row {number}"
        if not header:
            header = _column_names(cells, where)
            answer_places = [place for place, name in enumerate(header) if plain_name(name) in ANSWER_COLUMNS]
            continue
        if _has_split_cell(cells, header, answer_places, layout):
            raise UserError(
                f"{where}: {len(cells)} cells under {_count_filled(header)} columns. "
                f"Put quotes around a value that contains {layout.delimiter!r}."
            )
        named_cells = itertools.zip_longest(header, cells, fillvalue="")
        row = {name: cell for name, cell in named_cells if name}
        for place in answer_places:
            _check_number_format(row[header[place]], layout.delimiter, path, number)
        yield number, row
