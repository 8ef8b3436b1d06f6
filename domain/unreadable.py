"""Explains why a stored custom resource does not fit this release's model, as happens after a rollback."""

from pydantic import ValidationError

_MAX_REASON = 900


def unreadable_reason(error: ValidationError, *prefix: str) -> str:
    """Name each bad field, under the path `prefix`. No value is quoted, because one may be a secret."""
    problems = []
    for problem in error.errors():
        path = ".".join(map(str, (*prefix, *problem["loc"])))
        problems.append(f"{path}: {problem['msg']:.200}")
    return f"nothing is changed, since {'; '.join(problems)}"[:_MAX_REASON]
