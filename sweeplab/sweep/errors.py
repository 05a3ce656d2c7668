"""The one error that users are meant to see, and the wording of its commonest causes."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


class BadInput(ValueError):
    """A request that was refused, with nothing queued. The message names the cause and the remedy."""


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """The remedy for a name that is not among the choices."""
    names = list(choices)
    close = difflib.get_close_matches(wrong, names, n=1) or [n for n in names if n.endswith(f".{wrong}")]
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def sentence(message: object) -> str:
    return str(message) if str(message).endswith((".", "?")) else f"{message}."


def first_problem(error: "ValidationError") -> tuple[tuple[Any, ...], str]:
    """The key that a validation error is about, and what to do about it."""
    # A misspelt key also makes the right one go missing, and the spelling is the cause.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    if problem["type"] == "extra_forbidden":
        return problem["loc"], "unknown key."
    if problem["type"] == "missing":
        return problem["loc"], "is required. Give it a value."
    if problem["type"] == "value_error":
        return problem["loc"], sentence(problem["ctx"]["error"])
    wanted = problem["msg"].removeprefix("Input ")
    return problem["loc"], f"{wanted}, but is {problem['input']!r}. Correct the value."
