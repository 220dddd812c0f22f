"""Maths answers: the ones that a row accepts, the one that a reply gives, and whether they are equal."""

import ast
import itertools
import math
import re
from contextlib import suppress
from dataclasses import dataclass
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
    answers = [final_answer(_as_text(item)) for item in items if item is not None]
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


def _as_text(item: Any) -> str:
    is_not_a_number = isinstance(item, float) and math.isnan(item)  # how pandas writes an empty cell
    if isinstance(item, dict) or is_not_a_number:
        raise ValueError(f"the answer must be a number, a text or a list of them, not {str(item)[:40]!r}")
    if isinstance(item, float):
        return str(item).replace("inf", r"\infty")
    return str(item)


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


# ---- The final answer of a reply or a worked solution: the last that it marks, with a box or with "####" ----

_MARK_START = re.compile(r"\\(?:boxed|fbox)\b\s*(?P<brace>\{)?|#{4,}")
_BOXES_OF_ONE_ANSWER = re.compile(r".{0,10}|.{0,30}(?:,|\band\b|\bor\b).{0,30}", re.DOTALL)  # what lies between
_LINE = re.compile(r"(?:(?!####|\\boxed|\\fbox).)*")  # It ends early at another mark.
_LABEL = re.compile(r"^(?:the )?(?:final )?answer(?: is)?\b[:*\s]*", re.IGNORECASE)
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


def final_answer(solution: str) -> str:
    """What a worked solution marks as its result, or all of a bare answer."""
    marked = _joined(_answer_marks(solution), solution)
    if marked is not None:
        return marked
    stated = re.search(r"[Tt]he (?:final )?answer is:?(.+?)\.?$", solution.strip())  # MetaMath
    return stated.group(1).strip() if stated else solution.strip()


def boxed_answer(text: str) -> str | None:
    r"""What the last \boxed{} holds, which is "" if it is cut off. It is None if there is no box."""
    return _joined([mark for mark in _marks(text) if mark.kind == "box"], text)


def _joined(marks: list[_Mark], text: str) -> str | None:
    r"""What the last mark holds. Boxes that stand together, as in "\boxed{1} or \boxed{2}", are one answer."""
    if not marks:
        return None
    together = [marks[-1].content]
    for later, earlier in itertools.pairwise(reversed(marks)):
        are_filled_boxes = all(mark.kind == "box" and mark.content for mark in (earlier, later))
        if not are_filled_boxes or not _BOXES_OF_ONE_ANSWER.fullmatch(text, earlier.end, later.start):
            break
        together.append(earlier.content)
    return ", ".join(dict.fromkeys(reversed(together)))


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
            continue  # It is inside the box before.
        if sign["brace"]:
            closing = closing_braces.get(sign.end(), sign.end())
            marks.append(_Mark(text[sign.end() : closing].strip(), sign.start(), closing, "box"))
            continue

        line = next(_LINE.finditer(text, sign.end())).group()
        end = sign.end() + len(line)
        if not sign.group().startswith("#"):  # MATH has "$\boxed 2$".
            marks.append(_Mark(line.partition("$")[0].strip(" ."), sign.start(), end, "box"))
            continue
        only_closes_a_mark = marks and end == len(text) and not re.search(r"\w", text[marks[-1].end :])  # #### 18 ####
        if not only_closes_a_mark:
            marks.append(_line_mark(text, line, sign.start(), end))
    return marks


def _line_mark(text: str, line: str, start: int, end: int) -> _Mark:
    """The mark of a `line` that follows "####", with which Markdown starts a heading too."""
    content = _LABEL.sub("", line.strip().strip("*: "))
    below = text[end : end + _BELOW_CHARS].strip()
    is_one_last_line = _LINE.fullmatch(below) and len(text) <= end + _BELOW_CHARS
    if not content and is_one_last_line and not _PROSE.search(below):
        return _Mark(_LABEL.sub("", below), start, len(text), "line")  # The answer has a line of its own.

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


def without_numbered_headings(text: str) -> str:
    """The text without the headings whose own number could be taken for an answer."""
    for mark in reversed(_marks(text)):
        is_numbered = mark.content[:1].isdigit() or _NUMBERED_TITLE.match(mark.content)
        if mark.kind == "heading" and is_numbered:
            text = text[: mark.start] + text[mark.end :]
    return text


def final_value(text: str) -> Decimal | None:
    """The number in the last marked answer, or the last number of a text that marks none."""
    marks = _answer_marks(text)
    if not marks:
        return last_value(without_numbered_headings(text))

    content = _plain(marks[-1].content)
    if quantity := quantity_of(content):
        return quantity.value
    first = re.match(rf"{_OPENING}({_VALUE})", content)
    if first and not _FORMULA_GOES_ON.match(content, first.end()):
        return _evaluate(first[1])
    if marks[-1].kind == "line" and _PROSE.search(content):
        return last_value(content)
    result = content.rpartition("=")[2]
    is_one_number = len(re.findall(_VALUE, result)) == 1 and not re.search(r"\\sqrt|\\pi", result)
    return last_value(result) if is_one_number else None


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
_DECIMAL_COMMA = re.compile(
    r"(?<![\d.,(\[{])0(?:,|\{,\})(?=\d{3})"
)  # No thousands start with 0, but [0,100] is a pair.

_SHORT_UNITS = "mm cm km kg mg ml ft in lb oz mi yd hr sq cu hz ev kw kj pa m g"
# After a number, these words change its value or are variables. Other words of three letters or more are units.
_NOT_UNITS = re.compile(
    r"hundred|thousand|[a-z]+illion|dozen|half|halves|thirds?|quarters?|squared|cubed|factorial"
    r"|and|not|plus|minus|times|more|less|sqrt|root|sin|cos|tan|log|exp|[a-d]+|[p-r]+|[w-z]+"
)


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
    return re.sub(r"\\frac ?(\d|\{[^{}]*\}) ?(\d|\{[^{}]*\})", _braced_fraction, text)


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


def last_value(text: str, after: str = "") -> Decimal | None:
    """Like `last_number`, but it also reads fractions and scientific notation."""
    found = re.findall(f"{after}({_VALUE})", _plain(text))
    return _evaluate(found[-1]) if found else None


def quantity_of(text: str) -> Quantity | None:
    """The number that is the whole of `text`, apart from a currency, a unit or a percent sign."""
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1", _plain(text))
    text = re.sub(r"\\[,;:! ]|~", " ", text)
    text = re.sub("[$€£¥]", "", text).strip().removeprefix("+")
    number = re.match(_VALUE, text)
    if number is None:
        return None
    value = _evaluate(number.group())
    rest = text[number.end() :].removesuffix(".")
    is_percent = rest.strip() in ("%", "percent")
    if value is None or not (is_percent or _is_unit(rest)):
        return None
    return Quantity(value, is_percent)


def _is_unit(text: str) -> bool:
    """Whether `text`, which follows a number, is empty or only names a unit."""
    text = re.sub(r"^\s*(?:\^\s*\{?\\circ\}?|°)(?:\s*[CF]\b)?", "", text)
    if not text.strip():
        return True
    if not text.startswith(" "):
        return False  # 2m is a product.
    text = re.sub(r"(?<=[a-zA-Z])\s*(?:\^\{?-?\d\}?|[²³])", "", text)
    text = re.sub(r"/\s*[a-zA-Z]+", "", text)  # the "/s" of "m/s"
    words = text.lower().split()
    return bool(words) and all(map(_is_unit_word, words))


def _is_unit_word(word: str) -> bool:
    if word in _SHORT_UNITS.split():
        return True
    return word.isalpha() and len(word) >= 3 and not _NOT_UNITS.fullmatch(word)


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
    answer = boxed_answer(answer) or answer
    marks = _answer_marks(text)
    given = _joined(marks, text)
    if given is not None and _is_plainly_equal(answer, given):
        return True

    if given is None:
        guesses = _parse_prose(without_numbered_headings(text))
    elif marks[-1].kind == "line" and (_WORD.search(given) or _REMARK.search(given)):
        guesses = _parse_prose(given)
    else:
        guesses = _parse_formula(_as_latex(given))
    if _agree(_as_latex(answer), guesses):
        return True
    # "2e-1" is a fifth in Minerva, but in a calculus problem its e is Euler's number.
    if given and _EULER_SUM.fullmatch(given):
        guesses = _parse_formula(given)
    elif not _EULER_SUM.fullmatch(answer):
        return False
    return _agree(answer, guesses)


def _parse_formula(latex: str) -> list[Any]:
    """The whole formula, or only its text if it does not parse. By default, math-verify would take a number in it."""
    from math_verify import LatexExtractionConfig, parse

    box_first = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(rf"\boxed{{{latex}}}", box_first, extraction_mode="first_match", parsing_timeout=None)


def _parse_prose(text: str) -> list[Any]:
    """The answer that math-verify finds in a text that marks none."""
    from math_verify import parse

    if "$" not in text:
        text = _E_NOTATION.sub(r"$\g<0>$", text)  # math-verify reads a product only inside maths marks.
    return parse(_with_powers_of_ten(_DECIMAL_COMMA.sub("0.", text)), parsing_timeout=None)


def _agree(latex: str, guesses: list[Any]) -> bool:
    from math_verify import verify

    golds = _parse_formula(latex)
    if not verify(golds, guesses, timeout_seconds=None):
        return False
    return not _small_values_differ(golds[0], guesses[0])


def _is_plainly_equal(answer: str, given: str) -> bool:
    """Whether both are one number or one text. Some answers in Minerva and OlympiadBench do not parse as LaTeX."""
    expected = quantity_of(answer)
    found = quantity_of(given)
    if expected and found:
        return expected.equals(found)
    return _spelling(answer) == _spelling(given) != ""


def _spelling(latex: str) -> str:
    latex = re.sub(r"\\text\s*\{([^{}]*)\}", r"\1", latex)
    latex = re.sub(r"\\left\b|\\right\b|\$", "", latex)
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", latex).removesuffix(".")  # The space in "2 1/2" matters.


def _as_latex(answer: str) -> str:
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
