"""Which answer a reply or a worked solution gives, when it has several marks, headings or a broken formula."""

import pytest

from envs import Reply
from envs.gsm8k import Gsm8k
from verbatim.data.answers import accepted_answers, final_value, gives_answer


def gsm8k_pays(answer, text, scoring="flexible", question="?"):
    env = Gsm8k(scoring)
    env.reset({"question": question, "answer": answer})
    return env.step(Reply(text, text)).reward == 1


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
    ("One box has \\boxed{9}. There are more.\nAnswer: 24", 24),
    ("One box has \\boxed{9}.\n**Final Answer:** **24**.", 24),
    ("#### 9\nNo. Answer:\n24", 24),
    ("One box has \\boxed{9}.\nanswer: $24$ pens\nThat is for 4 boxes.", 24),
    ("Answer: 9\nNo, I slipped: it is \\boxed{24}.", 24),
    ("Answer: $\\boxed{24}$", 24),
    ("\\boxed{24}\nAnswer: There are 24 pens in 4 boxes.", 24),
    ("\\boxed{24}\nAnswer: see above", 24),
    ("\\boxed{24}\nAnswer:", 24),
]
REPLIES = [
    ("One box has \\boxed{9}.\nAnswer: There are 24 pens.", 24),
    ("\\boxed{24}\nAnswer: unknown", None),
    ("One box has \\boxed{4}.\nAnswer: 4 * 6 = 24\nI hope that helps.", 24),
    ("It is \\boxed{9} or \\boxed{24}.", None),
    ("It is \\boxed{9} if the loose pens are left out of the count, and if not \\boxed{24}.", None),
    ("\\[\\boxed{9}\\]\nor\n\\[\\boxed{24}\\]", None),
    ("\\boxed{9 \\text{ or } 24}", None),
    ("\\boxed{9, 24}", None),
    ("#### 9 or #### 24", None),
    ("Answer: 9 or 24", None),
    ("Answer: 9 or \\boxed{24}", None),
    ("It is \\boxed{9}. No, \\boxed{24}.", 24),
    ("A: \\boxed{9}\nB: \\boxed{24}", 24),
    ("It is \\boxed{48/2}, or \\boxed{24}.", 24),
]


@pytest.mark.parametrize(("text", "expected"), TEXTS + REPLIES)
def test_a_reply_gives_its_last_marked_answer(text, expected):
    assert final_value(text) == expected
    paid = [number for number in (1, 2, 3, 4, 9, 24) if gives_answer(str(number), text)]
    assert paid == ([expected] if expected else [])


@pytest.mark.parametrize("text", ["Answer: 4 boxes hold 5 each, and 4 more make 24.", "Answer: 4 * 5 = 20\nSo 24."])
def test_working_that_starts_with_the_label_is_no_answer(text):
    assert final_value(text) == 24


@pytest.mark.parametrize(("text", "expected"), TEXTS)
def test_a_worked_solution_accepts_its_last_marked_answer(text, expected):
    if expected is None:
        with pytest.raises(ValueError, match="answer is empty"):
            accepted_answers({"answer": text})
    else:
        (answer,) = accepted_answers({"answer": text})
        assert final_value(f"#### {answer}") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [(STEPS + "\\boxed{24}", False), ("Answer: 24", False), ("#### 24\nSo \\boxed{24}.", True), ("#### 24. So.", True)],
)
def test_strict_scoring_needs_an_answer_after_hashes(text, expected):
    assert gsm8k_pays(24, text, "strict") == expected


@pytest.mark.parametrize(
    ("box", "expected"),
    [(r"\text{none}", None), ("2^5", None), ("12,5", None), ("0,125", 0.125), ("x = 24", 24), ("4 * 6 = 24", 24)],
)
def test_only_the_last_box_gives_a_number(box, expected):
    assert final_value(rf"I get \boxed{{9}}. But then it must be \boxed{{{box}}}, for 4 boxes.") == expected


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
        ("2", "2/x", False),
    ],
)
def test_a_formula_is_never_read_as_a_number_inside_it(answer, given, is_right):
    assert gives_answer(answer, rf"So $\boxed{{{given}}}$.") == is_right


@pytest.mark.parametrize("text", [r"\boxed{2} and \boxed{1}", "(a) \\boxed{1}.\n(b) \\boxed{2}", "Answer: 1, 2"])
def test_the_parts_of_one_answer_may_each_have_a_box(text):
    assert [gives_answer(answer, text) for answer in ("1, 2", "1", "1, 3")] == [True, False, False]


@pytest.mark.parametrize("form", [r"\boxed{@}", "#### @", "Answer: @", "It comes to @."])
@pytest.mark.parametrize(
    ("given", "wrong", "right"),
    [("3 million", "3", "3,000,000"), ("2.5 Billion", "2.5", "2500 million"), ("3 hundred thousand", "300", "300000")],
)
def test_a_word_of_scale_is_part_of_the_number(form, given, wrong, right):
    text = form.replace("@", given)
    for pays in (gives_answer, gsm8k_pays):
        assert (pays(wrong, text), pays(right, text)) == (False, True)


def test_a_question_in_millions_may_have_its_answer_in_millions():
    paid = [gsm8k_pays(4, f"#### {given}", question="Of 32 million?") for given in ("4 million", "4", "4 billion")]
    assert paid == [True, True, False]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("5 east", ["5 East", r"5\text{ km east}"], ["5 west", "5 north east", "5"]),
        (r"2\sqrt{3}\text{ east}", [r"\sqrt{12}\text{ east}"], [r"2\sqrt{3}\text{ west}"]),
        (r"3\text{ p.m.}", [r"3.0\text{ p.m.}"], [r"3\text{ a.m.}"]),
        ("2 mgh", ["2mgh", "2 ghm"], ["2", "2 kg"]),
        ("2 m g h", ["2 m g h"], ["2"]),
        ("2ab", ["2ab"], ["2"]),
        ("18 apples", ["18", "18 red apples"], ["18 pears"]),
        ("1 apple", ["1"], ["1 pear"]),
        ("10 years old", ["10"], ["11"]),
        (r"5\text{ N}", ["5", r"5\text{ newtons}"], ["6"]),
        ("5", ["5 east", "5 lbs"], ["5 mgh"]),
    ],
)
def test_words_must_agree_and_only_a_unit_may_be_left_out(answer, right, wrong):
    assert [given for given in right + wrong if gives_answer(answer, rf"\boxed{{{given}}}")] == right


def test_a_sentence_must_have_the_answers_words_too():
    assert [gives_answer("5 east", f"It ends 5 {way} of the start.") for way in ("east", "west")] == [True, False]


@pytest.mark.parametrize(
    ("answer", "cause"), [("0,125", "local format"), (STEPS, "marks no result"), ("We add them up.\nSo 5.", "marks no")]
)
def test_a_reference_without_a_clear_answer_is_refused(answer, cause):
    with pytest.raises(ValueError, match=cause):
        accepted_answers({"answer": answer})
