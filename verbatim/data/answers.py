"""Maths answers: the ones that a row accepts, the one that a reply gives, and whether they are equal."""

import ast
import itertools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

from envs.base import Row
from verbatim.data.rows import ANSWER_COLUMNS, answer_of, chosen_column, find

# OlympiadBench and OpenMathInstruct have these beside a "solution", which need not mark its result.
_SHORT_ANSWER_COLUMNS = ("final_answer", "expected_answer")

_LOCAL_NUMBER = re.compile(r"-?[1-9]\d{0,2}(?:[.\s]\d{3})+,\d\d|-?0\d*,\d{3}|\d[\d.,]*-")  # 12.345,75 or 0,125 or 7-
_MISSING_VALUE = re.compile(r"NaN|nan|N/A|n/a|NULL|null|#[A-Z/0]+[!?]?")  # #DIV/0!
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_ITEM = rf"{_QUOTED}|-?\d[\d.eE+-]*"
_LIST_AS_TEXT = re.compile(rf"\[\s*(?:(?:{_ITEM})(?:\s*,\s*|\s+|(?=\])))*\]", re.DOTALL)


def accepted_answers(task: Row, has_intervals: bool = True) -> list[str]:
    """The answers of which a reply must give one. With `has_intervals`, the text [1, 2] is one answer, not two."""
    is_worked = chosen_column(task, ANSWER_COLUMNS) == "solution"
    answer = answer_of(task, (*_SHORT_ANSWER_COLUMNS, "solution") if is_worked else ANSWER_COLUMNS)
    if isinstance(answer, str):
        answer = _list_in_text(answer.strip(), has_intervals)

    items = answer if isinstance(answer, list) else [answer]
    answers = [_result_of(_as_text(item)) for item in items if item is not None]
    answers = [text for text in answers if text]
    if not answers:
        raise ValueError(f"the answer is empty: {str(answer)[-40:]!r}")
    for text in answers:
        if _MISSING_VALUE.fullmatch(text):
            raise ValueError(f"the answer {text!r} stands for a missing value. If it is meant, write \\text{{{text}}}")
        if _LOCAL_NUMBER.fullmatch(text):
            raise ValueError(f"the answer {text!r} is in a spreadsheet's local format. Write numbers as in -1200.5")
        if "####" in text or ("\n" in text and _PROSE.search(text)):
            raise ValueError('the answer is a worked solution that marks no result. End it in "#### 18" or \\boxed{18}')
    needs_all = str(find(task, ("is_multiple_answer",))).lower() == "true"  # OlympiadBench
    return [", ".join(answers)] if needs_all else answers


def _result_of(solution: str) -> str:
    """What a worked solution marks as its result, or all of a bare answer."""
    if marks := _answer_marks(solution):
        return _joined(_last_marks(marks, solution, _are_listed))
    stated = re.search(r"[Tt]he (?:final )?answer is:?(.+?)\.?$", solution.strip())  # MetaMath
    return stated.group(1).strip() if stated else solution.strip()


def _as_text(item: Any) -> str:
    is_not_a_number = isinstance(item, float) and math.isnan(item)  # how pandas writes an empty cell
    if isinstance(item, dict) or is_not_a_number:
        raise ValueError(f"the answer must be a number, a text or a list of them, not {str(item)[:40]!r}")
    return str(item).replace("inf", r"\infty") if isinstance(item, float) else str(item)


def _list_in_text(text: str, has_intervals: bool) -> str | list[str]:
    """The items of a list that JSON, Python or NumPy wrote into a CSV cell, or any other text as it is."""
    if not _LIST_AS_TEXT.fullmatch(text):
        return text
    items = re.findall(_ITEM, text, re.DOTALL)
    if has_intervals and len(items) > 1 and not re.search(_QUOTED, text):
        return text
    return [_unquote(item) for item in items]


def _unquote(item: str) -> str:
    r"""The item without its quotes and escapes. A JSON parser would read the \f of "\frac" as a form feed."""
    if item[0] not in "\"'":
        return item
    return re.sub(r"""\\(?:[\\"'/]|u[0-9a-fA-F]{4}|n(?![a-z]))""", _unescape, item[1:-1])


def _unescape(match: re.Match[str]) -> str:
    code = match.group()[1:]
    if code.startswith("u"):
        return chr(int(code[1:], 16))
    return "\n" if code == "n" else code


# ---- The answer that a text marks: in a box, after "####", or after "Answer:" ----

_MARK_START = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\b\s*(?P<brace>\{)?)|(?P<hashes>#{4,})"
    r"|(?:(?im:^[* ]*answer|final answer)|Answer|ANSWER)\** ?:(?! ?\})"
)
# A marked line may start with a label, and ends early at another mark.
_LINE = re.compile(r"(?i)(?:[*a-z ]{0,14}answer\**:)?(?:(?!(?: or \W?)?(?:####|\\boxed|\\fbox|answer\** ?:)).)*")
_FULL_STOP = re.compile(r"(?<!\\)[.!?][*$)]*\s|。")
_WORD = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{3,}(?![.(]\S)")  # not a command, its argument or a Python function
_PROSE = re.compile(r"\b[a-zA-Z]+ [a-zA-Z]+ [a-zA-Z]+\b")
_REMARK = re.compile(r"\d(?: \(.*=|, [a-z]+ )")  # 18 (9 * 2 = 18)
_OPENING = r"(?:[\s*$€£¥]|\\[($]|\\(?:text|textbf|mathbf)\{)*"  # what may stand before a marked number
_NUMBERED_TITLE = re.compile(r"(?:\d\d?(?:\.\d+)*[.):][\s*]+[^\W\d]|(?i:step|part|case) \d)(?:.*[^.!])?")  # 2. Money
_COUNTING_TITLE = re.compile(r"(\d(?:\.\d)?)(?:[.):]|[\s*:-]+[^\W\d]|st|nd|rd|th)")  # 3 steps, but also 3 apples
_BELOW_CHARS = 500  # How far below a "####" line working is looked for.
_ABOVE_CHARS = 80  # How far above it the result that it repeats is looked for.


@dataclass
class _Mark:
    content: str  # It is empty for a box that was cut off.
    start: int
    end: int
    kind: Literal["box", "line", "heading"]


def _last_marks(marks: list[_Mark], text: str, are_together: Callable[[str], bool]) -> list[_Mark]:
    """The last mark, and those that stand with it. `are_together` judges the text between two."""
    together = [marks[-1]]
    for later, earlier in itertools.pairwise(reversed(marks)):
        gap = text[earlier.end : later.start]
        can_pair = earlier.kind == later.kind == "box" or gap.startswith(" or ")
        if not (can_pair and earlier.content and later.content and are_together(gap)):
            break
        together.append(earlier)
    return together[::-1]


def _joined(marks: list[_Mark]) -> str:
    return ", ".join(dict.fromkeys(mark.content for mark in marks))


def _are_in_one_sentence(gap: str) -> bool:
    """A line's end ends a sentence too, unless little but an "or" stands there."""
    return not _FULL_STOP.search(gap) and bool(re.fullmatch(r".*|(?s:.{0,20}\bor\b.{0,20})", gap))


def _are_listed(gap: str) -> bool:
    """The parts of one answer, such as two roots, may each have a box on a line of its own."""
    return bool(re.fullmatch(r".{0,10}|.{0,30}(?:,|\band\b|\bor\b).{0,30}", gap, re.DOTALL))


def _answer_marks(text: str) -> list[_Mark]:
    marks = [mark for mark in _marks(text) if mark.kind != "heading"]
    is_only_a_sign_off = len(marks) == 1 and marks[0].kind == "line" and not marks[0].content  # It is 18. ####
    return [] if is_only_a_sign_off else marks


def _marks(text: str) -> list[_Mark]:
    text = text.rstrip()
    closing_braces = _closing_braces(text)
    marks: list[_Mark] = []
    for sign in _MARK_START.finditer(text):
        if marks and sign.start() < marks[-1].end:
            continue  # It is inside the mark before.
        if sign["brace"]:
            closing = closing_braces.get(sign.end(), sign.end())
            marks.append(_Mark(text[sign.end() : closing].strip(), sign.start(), closing, "box"))
            continue

        line = next(_LINE.finditer(text, sign.end())).group()
        end = sign.end() + len(line)
        if sign["box"]:  # MATH has "$\boxed 2$".
            marks.append(_Mark(line.partition("$")[0].strip(" ."), sign.start(), end, "box"))
        elif sign["hashes"]:
            only_closes_a_mark = marks and end == len(text) and not re.search(r"\w", text[marks[-1].end :])
            if not only_closes_a_mark:  # #### 18 ####
                marks.append(_line_mark(text, line, sign.start(), end))
        elif _states_answer(stated := _line_mark(text, line, sign.start(), end), marks, text):
            marks.append(replace(stated, kind="line"))
    return marks


def _states_answer(line: _Mark, earlier: list[_Mark], text: str) -> bool:
    """Whether the line after "Answer:" is an answer. Models also start their working so, or repeat a box in words."""
    is_working = _PROSE.search(line.content) or re.search(r"\d(?:.*=| \()", line.content)
    if quantity_of(line.content) and not is_working:
        return True
    if re.search(r"\d", text[line.end :]):
        return False
    is_formula = re.search(r"\\\w|\w ?[\^=/+,]|√|\d[a-zπ]|\d or ", line.content) and not _WORD.search(line.content)
    if is_formula and not is_working:
        return True
    earlier = [mark for mark in earlier if mark.kind != "heading"]
    if not earlier:
        return False  # The sentence is then read as a part of a text that marks nothing.
    numbers = [_evaluate(number) for number in re.findall(_VALUE, _plain(line.content.rpartition("=")[2]))]
    if quantity := quantity_of(earlier[-1].content):
        is_repeat = quantity.value in numbers
    else:
        is_repeat = _spelling(earlier[-1].content) in _spelling(line.content)
    return bool(numbers or line.content.isalpha()) and not is_repeat


def _line_mark(text: str, line: str, start: int, end: int) -> _Mark:
    """The mark of a `line` that follows "Answer:" or "####". Markdown starts a heading with the latter too."""
    content = _unlabelled(line)
    below = text[end : end + _BELOW_CHARS].strip()
    is_one_last_line = _LINE.fullmatch(below) and len(text) <= end + _BELOW_CHARS
    if not content and is_one_last_line and not _PROSE.search(below):
        return _Mark(_unlabelled(below), start, len(text), "line")  # The answer has a line of its own.

    if _NUMBERED_TITLE.fullmatch(content):
        is_heading = bool(below) or not content[:2].isdigit()  # A text may end in "#### 18. Done".
    elif not below:
        is_heading = False
    elif counted := _COUNTING_TITLE.match(content):
        is_result_of_above = last_number(text[max(0, start - _ABOVE_CHARS) : start]) == Decimal(counted[1])
        is_heading = bool(re.search(r"\d", below)) and not is_result_of_above
    else:
        starts_with_number = re.match(_OPENING + _VALUE, _plain(content))
        has_words = bool(_WORD.search(content))
        is_heading = not re.search(r"\w", content) or (has_words and not starts_with_number)
    return _Mark(content, start, end, "heading" if is_heading else "line")


def _unlabelled(line: str) -> str:
    line = re.sub(r"\*\*\.$", ".", line.strip()).strip('*:`"≈ ')
    return re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is)?\b[:*\s]*", "", line)


def _closing_braces(text: str) -> dict[int, int]:
    """For the place just after each opening brace, the place of the brace that closes it."""
    closing = {}
    unclosed = []
    for token in re.finditer(r"\\.|[{}]", text):
        if token.group() == "{":
            unclosed.append(token.end())
        elif token.group() == "}" and unclosed:
            closing[unclosed.pop()] = token.start()
    return closing


def _without_numbered_headings(text: str) -> str:
    """The text without the headings whose own number could be taken for an answer."""
    for mark in reversed(_marks(text)):
        is_numbered = mark.content[:1].isdigit() or _NUMBERED_TITLE.match(mark.content)
        if mark.kind == "heading" and is_numbered:
            text = text[: mark.start] + text[mark.end :]
    return text


def has_number_after_hashes(text: str) -> bool:
    return _last_value(_without_numbered_headings(text), after=r"####[ *]*(?:\$?\\boxed\{|\\\( ?)?") is not None


def final_value(text: str) -> Decimal | None:
    """The number that a text marks as its answer, or its last number if it marks none. A hedge gives None."""
    marks = _answer_marks(text)
    if not marks:
        return _last_value(_without_numbered_headings(text))
    *others, last = [_value_of(mark) for mark in _last_marks(marks, text, _are_in_one_sentence)]
    return last if all(other == last for other in others) else None


def _value_of(mark: _Mark) -> Decimal | None:
    content = _plain(mark.content)
    if quantity := quantity_of(content):
        return quantity.value
    first = re.match(rf"{_OPENING}({_VALUE})", content)
    if first and not _FORMULA_GOES_ON.match(content, first.end()):
        second = _ALTERNATIVE.match(content, first.end())
        is_hedge = second and _evaluate(second[1]) != _evaluate(first[1])
        return None if is_hedge else _evaluate(first[1])
    if mark.kind == "line" and _PROSE.search(content):
        return _last_value(content)
    result = content.rpartition("=")[2]
    is_one_number = len(re.findall(_VALUE, result)) == 1 and not re.search(r"\\sqrt|\\pi", result)
    return _last_value(result) if is_one_number else None


# ---- Numbers as people and models write them ----

_SIGN = r"(?:(?<![\w)])-)?"  # A dash after a digit or a bracket is a subtraction, not a sign.
# Commas count only between groups of three.
_UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
NUMBER = rf"{_SIGN}\$?{_UNSIGNED}"


def to_number(text: str) -> Decimal:
    return Decimal(text.replace(",", "").replace("$", ""))


def last_number(text: str, after: str = "") -> Decimal | None:
    """The last number in `text` that directly follows the pattern `after`."""
    found = re.findall(f"{after}({NUMBER})", text)
    return to_number(found[-1]) if found else None


_POWER = r"10(?: ?\^ ?|\*\*)(?:\{\s*[-+]?\d{1,3}\s*\}|\([-+]?\d{1,3}\)|[-+]?\d{1,3}(?!\d))"
_SCALE = rf"\.?[eE][-+]?\d{{1,3}}(?!\d)|\s*(?:\\times|\\cdot|[x×*·])\s*{_POWER}"
# The forms are tried in this order, so that the start of a long one is not taken for a plain number.
_FORMS = (
    rf"(?P<whole>\d+ ?)?\\frac\{{(?P<top>-?{_UNSIGNED})\}}\{{(?P<bottom>-?{_UNSIGNED})\}}",  # 2\frac{1}{2}
    rf"(?P<whole>\d+ )?(?P<top>{_UNSIGNED})\.? ?/ ?(?P<bottom>{_UNSIGNED})",  # 2 1/2, or Minerva's 1./3
    rf"(?P<scale>{_POWER})",  # 10^{-3}
    rf"(?P<top>{_UNSIGNED})(?P<scale>{_SCALE})?",  # 1,200.5 or 4.5e33 or 4.5 \times 10^{33}
)
_ANY_FORM = "|".join(re.sub(r"\?P<\w+>", "?:", form) for form in _FORMS)
_VALUE = rf"{_SIGN}(?:\$-|\$)?(?:{_ANY_FORM})"
# After a number, these make it a part of something else: 2\sqrt{3}, 2^5 and 2,5 are not 2.
_FORMULA_GOES_ON = re.compile(r"\s*(?:\\sqrt|\\pi|(?:[-+*/^×]|\\times|\\cdot|\\div)\s*[{(]?\d)|,\d")
_ALTERNATIVE = re.compile(rf"(?:[\s$]|\\text\{{)*(?:,|or|and)[\s$}}\\]+({_VALUE})")  # the "or 24" of "9 or 24"
_DECIMAL_COMMA = re.compile(r"(?<![\d.,(\[{])0(?:,|\{,\})(?=\d{3})")  # 0,125 has no thousands, but [0,100] is a pair.

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # powers of ten
_SCALE_WORD = "|".join(_SCALES)
_SCALED = re.compile(rf"({_VALUE})(?:((?:[\s$~]|\\[,; ]|\\\w+\{{)*+)((?i: ?(?:{_SCALE_WORD})s?\b){{1,3}}))?")
_UNIT = re.compile(
    r"[ncdmk]?m|[mk]?g|m?[sl]|h|gm|cc|ft|in|oz|mi|sq|cu|k[wj]|(?:lb|yd|hr|pt|pc|min|sec)s?|[kmg]?(?:hz|ev|pa|wh|mol|cal)"
    r"|mph|kph|kmh|rpm|psi|ppm|atm|amu|rad|deg|gal|tb?sp|usd|eur|gbp|yuan|yen|feet|inches|celsius|fahrenheit|kelvin"
    r"|square|cubic|per|(?:kilo|centi|milli)?(?:met(?:er|re)|lit(?:er|re)|gram|second|joule|watt|volt|newton)s?"
    r"|(?:inch|foot|yard|mile|pound|ounce|gallon|minute|hour|day|week|month|year|degree|radian|ohm|dollar|cent|unit)s?"
    r"|percent|cups?|acres?|old|long|wide|tall|high|away|due|each|total"  # as in "10 years old"
)
# After a number, these change its value or are variables, as are fewer than three letters and those with no vowel.
_NOT_WORDS = re.compile(
    r"(?![ap]m$|up$)(?:half|halves|thirds?|quarters?|squared|cubed|factorial|and|not|plus|minus|times|more|less"
    r"|sqrt|root|sin|cos|tan|log|exp|[a-d]+|[p-r]+|[w-z]+|..?|[b-df-hj-np-tv-z]+)"
)
_COUNTED = re.compile(r"\w*[aeiouy]\w+s|\w*men|people|children|teeth|mice|sheep|fish|st|nd|rd|th|.*[^\x00-\x7f].*")


@dataclass
class Quantity:
    value: Decimal  # as written, so 25 for 25%
    is_percent: bool = False

    def readings(self) -> list[Decimal]:
        """Data sets and models write a quarter as 25%, as 25 and as 0.25."""
        return [self.value, self.value / 100] if self.is_percent else [self.value]

    def equals(self, other: "Quantity") -> bool:
        if self.is_percent and other.is_percent:
            return self.value == other.value
        return any(reading in other.readings() for reading in self.readings())


def _plain(text: str) -> str:
    """`text` with one spelling for each thing that LaTeX and Unicode can write in several ways."""
    text = _DECIMAL_COMMA.sub("0.", text)
    text = text.replace("−", "-").replace(r"\$", "$").replace(r"\%", "%")
    text = re.sub(r"\{,\}|,\\!\s*|(?<=\d)(?:\\,|[\u00a0\u202f])(?=\d{3}(?!\d))", ",", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\frac ?(\d|\{[^{}]*\}) ?(\d|\{[^{}]*\})", _braced_fraction, text)
    return _SCALED.sub(_multiplied_out, text)


def _multiplied_out(match: re.Match[str]) -> str:
    """3000000 for "3 million". Markup between the two stays, since it may be closed later."""
    number, markup, words = match.groups()
    value = _evaluate(number) if words else None
    if value is None:
        return match[0]
    return f"{value.scaleb(sum(_SCALES[word] for word in re.findall(_SCALE_WORD, words.lower()))):f}{markup}"


def in_scale_of(question: str, text: str) -> str:
    """The text without the words of scale that the question has. One in millions may have 4 for "4 million"."""
    return re.sub(_SCALE_WORD, lambda word: "" if word[0] in question else word[0], text)


def _braced_fraction(match: re.Match[str]) -> str:
    top, bottom = (part.strip("{ }") for part in match.groups())
    return rf"\frac{{{top}}}{{{bottom}}}"


def _evaluate(text: str) -> Decimal | None:
    """The value of a text that matches `_VALUE`, or None if it divides by zero."""
    unsigned = text.lstrip("-$")
    matches = (re.fullmatch(form, unsigned) for form in _FORMS)
    parts = next(match for match in matches if match).groupdict()

    digits = (parts.get("top") or "1").replace(",", "")
    if parts.get("scale"):
        exponent = re.findall(r"[-+]?\d+", parts["scale"])[-1]
        digits = f"{digits}e{exponent}"
    value = Decimal(digits)
    if parts.get("bottom"):
        bottom = to_number(parts["bottom"])
        if bottom == 0:
            return None
        whole = Decimal(parts["whole"] or 0)
        value = (whole * bottom + value) / bottom
    is_negative = "-" in text.removesuffix(unsigned)
    return value.copy_negate() if is_negative else value


def _last_value(text: str, after: str = "") -> Decimal | None:
    """Like `last_number`, but it also reads fractions and scientific notation."""
    found = re.findall(f"{after}({_VALUE})", _plain(text))
    return _evaluate(found[-1]) if found else None


def quantity_of(text: str) -> Quantity | None:
    """The number that is the whole of `text`, apart from a currency, a percent sign, units and words."""
    text = re.sub("[$€£¥]", "", _unwrapped(_plain(text))).strip().removeprefix("+")
    number = re.match(_VALUE, text)
    if number is None or (value := _evaluate(number.group())) is None:
        return None
    rest = text[number.end() :].removesuffix(".")
    is_percent = rest.strip() in ("%", "percent")
    is_apart = not rest or rest.startswith(" ")  # 2m is a product.
    has_only_words = all(_UNIT.fullmatch(word) or _is_word(word) for word in rest.lower().split())
    return Quantity(value, is_percent) if is_percent or (is_apart and has_only_words) else None


def _unwrapped(latex: str) -> str:
    """The text without what is around or on its units: LaTeX's fonts and spaces, a degree, a power and the "/s"."""
    latex = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1", latex)
    latex = re.sub(r"\\[,;:! ]|~|(?:\^\s*\{?\\circ\}?|°)(?:\s*[CF]\b)?", " ", latex)
    return re.sub(r"(?<=[a-zA-Z])(?:\s*+(?:\^\{?-?\d\}?|[²³]|/\s*[a-zA-Z]+))+", "", latex)


def _is_word(letters: str) -> bool:
    return letters.isalpha() and not _NOT_WORDS.fullmatch(letters)


def _has_words_of(answer: str, given: str, is_sentence: bool) -> bool:
    """Whether `given` fits what follows the answer's number. Only a unit may be left out, and "apples" is one."""
    is_upright = bool(re.search(r"\\(?:text|mathrm|mbox)", answer))  # Then a letter or two are a unit's symbol.
    answer = re.sub(r"\\[a-zA-Z]+", "", _unwrapped(_plain(answer.rpartition("=")[2])))
    if not re.fullmatch(r"[\W\d]*\d[\s{}^$]*+[\w\s.}$]*", answer):
        return True  # It is a formula, which math-verify compares.
    given = _unwrapped(_plain(given)).lower()
    expected = _after_number(answer.lower())
    words = [word.removesuffix("s") for word in expected if _is_word(word)]
    found = [word.removesuffix("s") for word in _after_number(given) if _is_word(word)]
    if any(map(_COUNTED.fullmatch, expected)) or (words and re.match(r"\W*1 ", answer)):
        return is_sentence or not (words and found) or any(word in found for word in words)
    if words and not re.search(r"\d[a-zA-Z]", answer):  # Letters that touch the number are variables.
        return words == (found[: len(words)] if is_sentence else found)
    return all(set(letters) <= set(given) for letters in expected if len(letters) > 2 or not is_upright)


def _after_number(text: str) -> list[str]:
    """The runs of letters that follow the last number and are no known unit."""
    tail = re.split(r"\d", text)[-1]
    tail = re.sub(r"\.|(?<=\b[a-z]) (?=[a-z]\b)", "", tail)  # "p.m." and "m g h" are each one run.
    return [letters for letters in re.findall(r"(?<!\\)\b\w+", tail) if not _UNIT.fullmatch(letters)]


# ---- Formulas: math-verify's verdict, with mends for the forms that it misreads ----

_SMALL = 1e-3  # math-verify rounds to six decimal places, which leaves a smaller number too few digits.
_SMALL_TOLERANCE = 1e-5  # relative

_E_NOTATION = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?|-?\.\d+)\.?[eE](-?)\+?0*(\d+)(?![\w^])")
_EULER_SUM = re.compile(r"-?\de[-+]\d")
_PYTHON_SYNTAX = re.compile(r"\b(?:np|numpy|math)\.|\*\*|(?<!\\)sqrt\(")
_OPERATORS = {
    ast.Add: "({0} + {1})",
    ast.Sub: "({0} - {1})",
    ast.Mult: r"({0} \cdot {1})",
    ast.Div: r"\frac{{{0}}}{{{1}}}",
    ast.Pow: "({0})^{{{1}}}",
}
_LATEX_NAMES = {"log": "ln", "log10": "log", "asin": "arcsin", "acos": "arccos", "atan": "arctan", "inf": "infty"}


def gives_answer(answer: str, text: str) -> bool:
    """Whether the reply `text` gives `answer`. It can hang on 9^9^9^9, so call it in a process that can be killed."""
    marks = _answer_marks(text)
    if not marks:
        return _is_equal(answer, _without_numbered_headings(text), is_prose=True)
    in_sentence = _last_marks(marks, text, _are_in_one_sentence)
    if all(_is_equal(answer, mark.content, _is_prose(mark)) for mark in in_sentence):
        return True
    # Different answers are right only as the parts of one, as "1, 2" has them.
    parts = max(in_sentence, _last_marks(marks, text, _are_listed), key=len)
    return len(parts) > 1 and quantity_of(answer) is None and _is_equal(answer, _joined(parts), is_prose=False)


def _is_prose(mark: _Mark) -> bool:
    return mark.kind == "line" and bool(_WORD.search(mark.content) or _REMARK.search(mark.content))


def _is_equal(answer: str, given: str, is_prose: bool) -> bool:
    """Whether `given` is the answer, or with `is_prose`, whether it holds the answer where math-verify looks."""
    if _spelling(answer) == _spelling(given) != "":  # Some answers in Minerva and OlympiadBench do not parse.
        return True
    if not _has_words_of(answer, given, is_sentence=bool(_PROSE.search(given))):
        return False
    expected = quantity_of(answer)
    found = quantity_of(given)
    if expected and found and expected.equals(found):
        return True

    guesses = _parse_prose(given) if is_prose else _parse_formula(_as_latex(given))
    if _agree(_as_latex(answer), guesses):
        return True
    # "2e-1" is a fifth in Minerva, but in a calculus problem its e is Euler's number.
    if _EULER_SUM.fullmatch(given):
        return _agree(answer, _parse_formula(given))
    return bool(_EULER_SUM.fullmatch(answer)) and _agree(answer, guesses)


def _parse_formula(latex: str) -> list[Any]:
    """The whole formula, or only its text if it does not parse. By default, math-verify would take a number in it."""
    from math_verify import LatexExtractionConfig, parse

    box_first = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(rf"\boxed{{{latex}}}", box_first, extraction_mode="first_match", parsing_timeout=None)


def _parse_prose(text: str) -> list[Any]:
    """The answer that math-verify finds in a text that marks none."""
    from math_verify import parse

    text = _SCALED.sub(_multiplied_out, text)
    if "$" not in text:
        text = _E_NOTATION.sub(r"$\g<0>$", text)  # math-verify reads a product only inside maths marks.
    return parse(_with_powers_of_ten(_DECIMAL_COMMA.sub("0.", text)), parsing_timeout=None)


def _agree(latex: str, guesses: list[Any]) -> bool:
    from math_verify import verify

    golds = _parse_formula(latex)
    if not verify(golds, guesses, timeout_seconds=None):
        return False
    return not _small_values_differ(golds[0], guesses[0])


def _spelling(latex: str) -> str:
    latex = re.sub(r"\\text\s*\{([^{}]*)\}", r"\1", latex)
    latex = re.sub(r"\\left\b|\\right\b|\$", "", latex)
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", latex).removesuffix(".")  # The space in "2 1/2" matters.


def _as_latex(answer: str) -> str:
    answer = _SCALED.sub(_multiplied_out, answer)
    answer = re.sub(r"(?<!\\)\$|(?<!\\)\\[()]", "", answer).strip()  # OlympiadBench writes "$1$, $2$".
    answer = _DECIMAL_COMMA.sub("0.", answer.strip("*").removeprefix(r"\approx"))
    answer = re.sub(r"(?<!\\right)(?<!\\)[.,;]$", "", answer)  # With its sentence's full stop, it may not parse.
    if _PYTHON_SYNTAX.search(answer):
        with suppress(SyntaxError, ValueError, RecursionError):  # It may be LaTeX in Markdown's bold.
            answer = _python_as_latex(ast.parse(answer, mode="eval").body)
    answer = re.sub(r"(?<=\d)\.(?=/)", "", answer)  # Minerva writes "-1./3".
    return _with_powers_of_ten(answer)


def _with_powers_of_ten(latex: str) -> str:
    """The text with 4.5e33 written as a power of ten, since math-verify reads that e as Euler's number."""
    return _E_NOTATION.sub(r"\1 \\times 10^{\2\3}", latex)


def _python_as_latex(node: ast.expr) -> str:
    """The LaTeX of an answer in Python, such as Minerva's np.arcsin(10/13). It is never run."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return str(node.value)
    if isinstance(node, ast.Name | ast.Attribute):
        name = node.id if isinstance(node, ast.Name) else node.attr
        return name if len(name) == 1 else "\\" + _LATEX_NAMES.get(name, name)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return f"(-{_python_as_latex(node.operand)})"
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)].format(_python_as_latex(node.left), _python_as_latex(node.right))
    if isinstance(node, ast.Call) and len(node.args) == 1:
        function = _python_as_latex(node.func)
        argument = _python_as_latex(node.args[0])
        return rf"\sqrt{{{argument}}}" if function == r"\sqrt" else f"{function}({argument})"
    raise ValueError("not arithmetic")


def _small_values_differ(gold: Any, guess: Any) -> bool:
    """Whether the answers differ in values too small for math-verify, to which 1e-19 and 2e-19 are both zero."""
    expected = _magnitudes(gold)
    found = _magnitudes(guess)
    if len(expected) != len(found):
        return False
    for first, second in zip(expected, found, strict=True):
        size = max(abs(first), abs(second))
        if size < _SMALL and abs(first - second) > _SMALL_TOLERANCE * size:
            return True
    return False


def _magnitudes(parsed: Any) -> list[Any]:
    """The values of the numbers that a parsed answer consists of, or none if it has variables."""
    import sympy

    if isinstance(parsed, sympy.Eq):
        return _magnitudes(parsed.rhs)
    if isinstance(parsed, sympy.Interval):
        return _magnitudes(parsed.start) + _magnitudes(parsed.end)
    if isinstance(parsed, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase):
        return sorted(value for part in parsed for value in _magnitudes(part))
    if isinstance(parsed, sympy.Expr) and not parsed.free_symbols:
        value = parsed.doit().evalf()
        if value.is_Number and value.is_finite:
            return [value]
    return []
