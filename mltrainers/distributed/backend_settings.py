"""Send the caller's backend settings to the workers, and collect the backends that they used."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

from mltrainers import dispatch
from mltrainers.config import config_context, is_strict
from mltrainers.dispatch import AUTO, SKLEARN, DispatchResult


class BackendReport(NamedTuple):
    """The backend that one task ran on."""

    backend: str
    fallback_reason: str | None
    should_warn: bool


class BackendSettings(NamedTuple):
    """The caller's settings. Each worker applies the dispatch rules to them independently."""

    backend: str
    strict: bool

    @classmethod
    def resolve(cls, backend: str | None) -> Self:
        return cls(dispatch.resolve_backend(backend), is_strict())

    def apply(self) -> AbstractContextManager[None]:
        return config_context(backend=self.backend, strict=self.strict)

    def make_report(self, result: DispatchResult[Any]) -> Counter[BackendReport]:
        """Describe a task's result, on its worker. Reports of several tasks can be added."""
        should_warn = self.backend != AUTO or dispatch.has_failures()
        return Counter([BackendReport(result.backend, result.fallback_reason, should_warn)])


def merge_reports[T](value: T, reports: Counter[BackendReport]) -> DispatchResult[T]:
    """A fit counts as accelerated only if no task fell back. The client issues the warning."""
    fallbacks = {report: count for report, count in reports.items() if report.fallback_reason}
    if not fallbacks:
        return DispatchResult(value, reports.most_common(1)[0][0].backend)
    first = next(iter(fallbacks))
    reason = str(first.fallback_reason)
    if first.should_warn:
        dispatch.warn_once(reason)
    if len(fallbacks) < len(reports):
        counts = f"{sum(fallbacks.values())} of {reports.total()}"
        reason = f"In {counts} Dask tasks, {reason[0].lower()}{reason[1:]}"
    return DispatchResult(value, SKLEARN, reason)
