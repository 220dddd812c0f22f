"""Which answer a reply or a worked solution gives, when it has several marks, headings or a broken formula."""

import pytest

from envs.gsm8k import flexible, strict
from verbatim.data.answers import accepted_answers, gives_answer

STEPS = "#### 1. Boxes\n4 * 5 = 20\n#### 2. Pens\n20 + 4 = 24\n"
TEXTS = [  # a text, and the answer that it gives
    ("#### 9\nNo, I slipped: it is \\boxed{24}.", 24),
    ("I get \\boxed{9}. No, I slipped.\n#### 24", 24),
    ("I get \\boxed{9}. No, I slipped.\n####\n24", 24),
    ("I get \\boxed{9}. No, I slipped.\n#### Answer: 24\nThanks.", 24),
    ("I get \\boxed{9}. But it is really $\\boxed 24$.", 24),
    ("I get \\boxed{9 and then, at last, \\boxed{24}", 24),
    ("In \\boxed{}: \\boxed{24}", 24),
    ("I get \\boxed{9}. On second thought it is \\boxed{24", None),
    ("I get \\boxed{9}. On second thought it is \\boxed", None),
    ("I get \\boxed{9}, no \\boxed{}", None),
    ("#### 9\nOn second thought it is \\boxed{ }", None),
    ("#### 9\nOn second thought it is\n####", None),
    (STEPS + "So \\boxed{24}.", 24),
    (STEPS + "The answer is 24.", 24),
    (STEPS + "#### 24", 24),
    ("\\boxed{24}\n#### 3. Check\nIt fits.", 24),
    ("#### 24\n#### Why\nThere are 4 boxes.", 24),
    ("#### 3 steps\n4 * 5 = 20\nThe answer is 24.", 24),
    ("#### 24 dollars", 24),
    ("#### 24 dollars\nThat is for 4 boxes.", 24),
    ("1 + 2 = 3\n#### 3 steps\nShe took 1 and then 2.", 3),
    ("#### 3 steps", 3),
    ("#### 24.", 24),
    ("#### 24. Done", 24),
    ("#### 24 ####", 24),
    ("#### \\boxed{24}", 24),
]


@pytest.mark.parametrize(("text", "expected"), TEXTS)
def test_a_reply_gives_its_last_marked_answer(text, expected):
    assert flexible(text) == expected and strict(text) in (expected, None)
    paid = [number for number in (1, 2, 3, 4, 9, 24) if gives_answer(str(number), text)]
    assert paid == ([expected] if expected else [])


@pytest.mark.parametrize(("text", "expected"), TEXTS)
def test_a_worked_solution_accepts_its_last_marked_answer(text, expected):
    if expected is None:
        with pytest.raises(ValueError, match="answer is empty"):
            accepted_answers({"answer": text})
    else:
        (answer,) = accepted_answers({"answer": text})
        assert flexible(f"#### {answer}") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [(STEPS + "\\boxed{24}", None), ("#### 24\nSo \\boxed{24}.", 24), ("#### 24. That is all.", 24)],
)
def test_strict_scoring_needs_an_answer_after_hashes(text, expected):
    assert strict(text) == expected


@pytest.mark.parametrize(
    ("box", "expected"),
    [(r"\text{none}", None), ("2^5", None), ("12,5", None), ("0,125", 0.125), ("x = 24", 24), ("4 * 6 = 24", 24)],
)
def test_only_the_last_box_gives_a_number(box, expected):
    assert flexible(rf"I get \boxed{{9}}. But then it must be \boxed{{{box}}}, for 4 boxes.") == expected


@pytest.mark.parametrize(
    ("answer", "given", "is_right"),
    [
        (r"$[1, 6) \cup\{8\}$.", "6", False),
        (r"$[1, 6) \cup\{8\}$.", r"\{8\} \cup [1, 6)", True),
        ("c(m+1 / 6)-E_{1}^{2}", "6", False),
        ("c(m+1 / 6)-E_{1}^{2}", "c(m+5 / 6)+E_{1}^{3}", False),
        ("c(m+1 / 6)-E_{1}^{2}", "c(m+1/6) - E_{1}^{2}", True),
        ("6", "c(m+1 / 6)-E_{1}^{2}", False),
        ("125", "0,125", False),
        ("[0,100]", r"\left[0, 100\right]", True),
    ],
)
def test_a_formula_is_never_read_as_a_number_inside_it(answer, given, is_right):
    assert gives_answer(answer, rf"So $\boxed{{{given}}}$.") == is_right


@pytest.mark.parametrize(
    ("answer", "cause"), [("0,125", "local format"), (STEPS, "marks no result"), ("We add them up.\nSo 5.", "marks no")]
)
def test_a_reference_without_a_clear_answer_is_refused(answer, cause):
    with pytest.raises(ValueError, match=cause):
        accepted_answers({"answer": answer})
