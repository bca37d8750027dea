"""Errors as RFC 9457 problem documents, and back."""

from http import HTTPStatus
from typing import Any

from cas import errors

MEDIA_TYPE = "application/problem+json"

_STATUSES: dict[type[errors.Error], int] = {
    errors.Invalid: 400,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.Damaged: 500,
    errors.Unavailable: 503,
    errors.NoSpace: 507,
}
_CLASSES = {status: kind for kind, status in _STATUSES.items()}
_STANDARD = ("type", "title", "status", "detail", "code")


def to_problem(error: errors.Error, status: int | None = None) -> dict[str, Any]:
    status = status or (411 if error.code == "LENGTH_REQUIRED" else _STATUSES[type(error)])
    standard = ("about:blank", HTTPStatus(status).phrase, status, error.message, error.code)
    return error.facts | dict(zip(_STANDARD, standard, strict=True))


def from_problem(problem: dict[str, Any]) -> errors.Error:
    facts = {key: value for key, value in problem.items() if key not in _STANDARD}
    return _CLASSES.get(problem["status"], errors.Invalid)(problem["code"], problem["detail"], **facts)
