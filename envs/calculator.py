"""Two-digit products. An answer counts only if the calculator returned it first."""

import ast
import operator
import re
from fractions import Fraction

from envs.base import Env, Message, Reply, Row, Step
from envs.multiply import factors, product_tasks
from envs.tools import ToolEnv
from verbatim.data.answers import last_number

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
MAX_EXPRESSION_CHARS = 200


def evaluate(expression: str) -> str:
    """Arithmetic on numbers with + - * / and brackets. Anything else is a ValueError."""

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(value=int() | float() as number):
                return Fraction(str(number))
            case ast.UnaryOp(op=ast.USub()):
                return -value(node.operand)
            case ast.BinOp() if type(node.op) in OPERATORS:
                return OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise SyntaxError

    if len(expression) > MAX_EXPRESSION_CHARS:
        raise ValueError(f"the expression is over {MAX_EXPRESSION_CHARS} characters")
    if not re.fullmatch(r"[\d\s.+\-*/()]+", expression):
        raise ValueError("use only numbers, + - * / and brackets")
    try:
        result = value(ast.parse(expression.strip(), mode="eval").body)
        if result.denominator == 1:
            return str(result)
        return str(float(result))
    except (SyntaxError, ArithmeticError):
        raise ValueError("that cannot be calculated") from None


class ProductTask(Env):
    """What the two ways of calling the calculator share."""

    @classmethod
    def tasks(cls, split: str) -> list[Row]:
        return product_tasks(split, 13, 99)  # the worked example, 12 * 34, is in neither split

    @classmethod
    def check(cls, task: Row) -> None:
        factors(task)

    def reset(self, task: Row) -> list[Message]:
        a, b = factors(task)
        self.product = a * b
        self.results: list[str] = []
        return [{"role": "user", "content": f"What is {a} times {b}?"}]

    def calculate(self, expression: str) -> str:
        """Work out an arithmetic expression.

        Args:
            expression: Numbers joined by + - * / and brackets.
        """
        self.results.append(evaluate(expression))
        return self.results[-1]

    def score(self, reply: Reply) -> float:
        was_calculated = str(self.product) in self.results
        is_right = last_number(reply.content) == self.product
        return float(was_calculated and is_right)


class Calculator(ProductTask):
    """The task with calls as a short tag, shown in one worked example, which a 135M model can follow."""

    EXAMPLE = (
        ("system", "You can use a calculator."),
        ("user", "What is 12 times 34?"),
        ("assistant", "<calc>12*34</calc>"),
        ("user", "Result: 408"),
        ("assistant", "The answer is 408."),
    )

    def reset(self, task: Row) -> list[Message]:
        example = [{"role": role, "content": content} for role, content in self.EXAMPLE]
        return example + super().reset(task)

    def step(self, reply: Reply) -> Step:
        call = re.search(r"<calc>([^<]*)</calc>", reply.content)
        if not call:
            return Step(reward=self.score(reply), done=True, metrics={"calls": len(self.results)})
        try:
            result = f"Result: {self.calculate(call[1])}"
        except ValueError as error:
            result = f"Error: {error}"
        return Step(observation=result, metrics={"calls": len(self.results)})


class CalculatorTools(ProductTask, ToolEnv):
    """The same task through the template's own tool calls, for models that were trained on them."""

    def __init__(self) -> None:
        self.tools = [self.calculate]

    def reset(self, task: Row) -> list[Message]:
        system = {"role": "system", "content": "Use the calculator, then give the answer."}
        return [system, *super().reset(task)]
