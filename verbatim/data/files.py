"""Data files and Hub data sets as rows, which `datasets` keeps on disk and which are decoded only when asked for."""

import csv
import glob
import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from envs.base import Row, is_image_part
from verbatim.data.rows import ANSWER_COLUMNS, PROMPT_FORMS, FileRow, plain_name
from verbatim.loading import in_start_folder
from verbatim.user_error import UserError, first_line

CACHE_VERSION = 3  # raise it when text files are read differently, so that cached tables are made again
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
        self._is_table = path.suffix.lower() in TABLE_SUFFIXES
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
        self._stored_images = self._keep_images_stored()
        self._columns = tuple(self.table.column_names)
        if self.is_text:  # Rows of JSON need not have the same keys.
            self._columns = tuple({name: None for names in self.table.unique("names") for name in json.loads(names)})

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._decode(self.table[int(index)], index)

    def __iter__(self) -> Iterator[Row]:
        batches = self.table.iter(batch_size=1000)
        cells = (values for batch in batches for values in zip(*batch.values(), strict=True))
        names = self.table.column_names
        for index, values in enumerate(cells):
            yield self._decode(dict(zip(names, values, strict=True)), index)

    def where(self, index: int) -> str:
        """The place of a row, for an error message."""
        number = self.table[index]["number"] if self.is_text else index + 1
        return f"{self.source}, row {number}"

    def with_null_cells(self, row: Row) -> Row:
        """A copy of `row` with None in each column of the file that is null, absent or (in a table) empty in it."""
        if self._is_table:
            row = {name: cell for name, cell in row.items() if cell != ""}
        return FileRow(dict.fromkeys(self._columns) | row, self._columns)

    def as_hashed(self, row: Row) -> Row:
        """The row as the hashes in a run's record cover it. A table's header counts in lower case there."""
        return {name.lower() if self._is_table else name: cell for name, cell in row.items()}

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
            row = _with_folder(row, self._folder)
        return FileRow(row, self._columns)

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
    config, _, named_split = rest.partition(":")
    usual_split = "test" if split == "eval" else split
    return datasets.load_dataset(name, config or None, split=named_split or usual_split)


def _records(path: Path, version: str) -> Iterator[Row]:
    """Each row as JSON text, so that Arrow guesses no types. `version` is only for the cache key."""
    for number, row in read_rows(path):
        yield {"number": number, "names": json.dumps(list(row)), "json": json.dumps(row, ensure_ascii=True)}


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


def _with_folder(value: Any, folder: str, is_image: bool = False) -> Any:
    """A row, or a part of one, in which the paths of images know `folder`."""
    if isinstance(value, list):
        return [_with_folder(item, folder, is_image) for item in value]
    if isinstance(value, dict):
        is_image = is_image or is_image_part(value)
        return {key: _with_folder(item, folder, is_image or _names_images(key)) for key, item in value.items()}
    if is_image and isinstance(value, str) and not os.path.isabs(value):
        path = RowPath(value)
        path.folder = folder
        return path
    return value


def _names_images(key: Any) -> bool:
    return plain_name(key) in ("image", "images")


# ---- JSONL, JSON, CSV and TSV files as people save them, read one row at a time ----
#
# Arrow's own readers guess types: "007" becomes 7, and "2024-01-01" a timestamp. These keep what the file says.

MAX_ROW_CHARS = 32_000_000
MAX_JSON_BYTES = 1_000_000_000  # an array has to be parsed whole
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLE_SUFFIXES)

_OPENING_LINES = 200  # A table's layout is worked out from this many lines.
_HEADER_SEARCH_ROWS = 10  # The header is one of this many opening rows.
_END_OF_PASTED_TABLE = ["```"]  # Markdown's fence. The one that opens it counts as a title.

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
            yield line.removeprefix("\ufeff")  # Files that were joined each bring their byte-order mark.


def _json_rows(path: Path) -> NumberedRows:
    opening = next(filter(str.strip, _lines(path)), "")
    if path.suffix.lower() == ".json" and opening.lstrip().startswith("["):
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


def _table_rows(path: Path) -> NumberedRows:
    csv.field_size_limit(MAX_ROW_CHARS)
    delimiter, title_count, is_padded = _find_layout(path)
    numbered = _numbered_cells(path, delimiter)
    titles = [cells for _, cells in itertools.islice(numbered, title_count)]
    number, header = next(numbered, (1, []))
    names = _names_in(header)
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f'{path}, row {number}: two columns are named "{name}".')

    for (number, cells), (_, next_cells) in itertools.pairwise(itertools.chain(numbered, [(0, [])])):
        where = f"{path}, row {number}"
        # Files that were joined repeat their header, and their title with perhaps another month in it.
        is_title = _names_in(next_cells) == names and cells[0] in [title[0] for title in titles if title[0]]
        if is_title or cells in [*titles, _END_OF_PASTED_TABLE] or _names_in(cells) == names:
            continue
        if sorted(_names_in(cells)) == sorted(names):
            raise UserError(f"{where}: the header is repeated with its columns in another order. Give them one order.")
        if _has_split_cell(cells, header, is_padded):
            raise UserError(
                f"{where}: {len(cells)} cells under {_width(header)} columns. "
                f"Put quotes around a value that contains {delimiter!r}."
            )
        row = {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}
        for name, cell in row.items():
            if plain_name(name) in ANSWER_COLUMNS:
                _check_number_format(cell, delimiter, where)
        yield number, row


def _numbered_cells(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(_lines(path), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    number = 1
    try:
        for cells in reader:
            if _width(cells):
                yield number, [cell if "\n" in cell else cell.strip() for cell in cells]  # Code must keep its indent.
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f'{path}, row {number}: {error}. Quote the whole cell, and double each " inside it.') from None


def _find_layout(path: Path) -> tuple[str, int, bool]:
    """The delimiter, how many rows of titles stand above the header, and whether all below it have a cell more."""
    opening = list(itertools.islice(_lines(path), _OPENING_LINES))
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    tables = {delimiter: list(filter(_width, csv.reader(opening, delimiter=delimiter))) for delimiter in delimiters}
    known = [
        (delimiter, index)
        for index in range(_HEADER_SEARCH_ROWS)
        for delimiter, rows in tables.items()
        if index < len(rows) and _is_known_header(rows[index], above=rows[:index])
    ]
    if known:  # The first row that names a column of ours is the header. A lone "Problem" above it is a title.
        delimiter, index = max(known, key=lambda place: _width(tables[place[0]][place[1]]) > 1)
    else:
        delimiter = max(tables, key=lambda one: sum(_width(cells) > 1 for cells in tables[one]))
        index = _count_titles(tables[delimiter])
    header, *rows = tables[delimiter][index:] or [[]]
    return delimiter, index, all(len(cells) > len(header) for cells in rows)


def _is_known_header(cells: list[str], above: list[list[str]]) -> bool:
    """Whether it names a column of ours. Under a header such as "word,hint", a cell "answer" is only a word."""
    is_data = any(_width(row) >= _width(cells) and re.fullmatch("[a-z0-9_]+", "".join(row)) for row in above)
    return not is_data and not {*PROMPT_FORMS, *ANSWER_COLUMNS}.isdisjoint(_names_in(cells))


def _count_titles(rows: list[list[str]]) -> int:
    """How many opening rows are narrower than most, or are a phrase such as "Tasks, March" above plain names."""
    widths = Counter(map(_width, rows))
    for index, (cells, next_cells) in enumerate(itertools.pairwise(rows)):
        is_phrase = any(cell.startswith(" ") for cell in cells) and all(map(str.isidentifier, next_cells))
        if _width(cells) >= max(widths, key=lambda width: (widths[width], width)) and not is_phrase:
            return index
    return 0


def _width(cells: list[str]) -> int:
    """The number of cells, less empty ones at the end."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _names_in(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells[: _width(cells)]]


def _has_split_cell(cells: list[str], header: list[str], is_padded: bool) -> bool:
    """Whether a delimiter without quotes seems to have split a cell, and pushed those after it to the right."""
    if _width(cells) > _width(header):
        return True
    if len(cells) <= len(header) or not cells[len(header) - 1] or plain_name(header[-1]) in ANSWER_COLUMNS:
        return False
    # The empty cell at the end is a stray delimiter if every row has one. Otherwise it is the last column's own.
    return not is_padded or bool(re.search(r"\b\d{1,3},\d{3}\b", ",".join(cells)))


def _check_number_format(answer: str, delimiter: str, where: str) -> None:
    """Refuse an answer such as (7), 12,5 or 1.200, which a spreadsheet may mean as -7, 12.5 or 1200."""
    if re.fullmatch(r"\([$€£]?\d+(?:(?:,\d{3})*\.\d+)?\)", answer):
        raise UserError(
            f"{where}: a spreadsheet writes a negative number as {answer}. "
            f"Write -{answer[1:-1]} if it is one, and {answer[1:-1]} if not."
        )
    found = re.fullmatch(r"[-−+$€£ ]*(\d+)([.,])(\d+)(?:[eE][-+]?\d+)?(?: ?[%€]| [^\d,]{1,12})?", answer)
    if not found or delimiter == ",":  # Countries with decimal commas separate their cells in other ways.
        return
    whole, separator, rest = found.groups()
    may_be_thousands = len(rest) == 3 and len(whole) <= 3 and not whole.startswith("0")
    if separator == ",":
        otherwise = f"{whole}{rest} if not" if may_be_thousands else f'"{whole}, {rest}" for two numbers'
        as_decimal = f"{whole}.{rest}0" if may_be_thousands else f"{whole}.{rest}"
        raise UserError(
            f"{where}: the comma in {answer} may be a decimal comma. Write {as_decimal} if it is, and {otherwise}."
        )
    if delimiter == ";" and may_be_thousands:
        raise UserError(
            f"{where}: in a file with semicolons, the point in {answer} may separate thousands. "
            f"Write {whole}{rest} if it does, and {whole}.{rest}0 if not."
        )
