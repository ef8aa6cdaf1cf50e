"""The results that a page or an export holds: a dataset's, and shipped ones beside them."""

from datetime import datetime, timezone
from pathlib import Path

from fib_apply.data.workload import CALL_FIELD, Workload
from fib_apply.evidence.currency import Machine
from fib_apply.evidence.migration import completed
from fib_apply.evidence.records import Evidence, is_shipped
from fib_apply.report.boards import Placing, boards_of
from fib_apply.report.explanation import Explainer
from fib_apply.report.records import Classified, records_of
from fib_apply.report.survey import Survey


class ReportContents:
    def __init__(self, root: Path, gpu_model: str | None, all_shipped: bool) -> None:
        """Evidence is judged for this machine, or for the one that last measured on `gpu_model`."""
        self.made = datetime.now(timezone.utc)
        self.survey = survey = Survey(root)
        self.explainer = Explainer(survey, gpu_model=gpu_model)
        if gpu_model:
            machine = Machine(gpu_model, self.explainer.libs)
            survey.own_records = records_of(survey.dataset, machine)
            survey.shipped_records = records_of(survey.shipped, machine)
        shipped = [each for each in survey.only_shipped if all_shipped or self._is_traced(each)]
        self.records = survey.own_records + shipped
        self.boards = boards_of(self.records, self.explainer.bans)
        self.definitions = survey.shipped.definitions | survey.dataset.definitions
        self._shipped_keys = {each.key for each in survey.shipped_records}

    def origin(self, record: Classified) -> str:
        """A dataset's copy of a shipped result is a shipped result."""
        copied = is_shipped(record.solution) and record.key in self._shipped_keys
        return "shipped" if copied or self.survey.is_shipped else "dataset"

    def origins(self, entry: Placing) -> list[str]:
        """Of the results that stand for a solution."""
        return sorted({self.origin(each) for each in entry.latest.values()})

    def _is_traced(self, record: Classified) -> bool:
        """Whether apply weighs a shipped result for one of the dataset's calls."""
        traces = self.survey.dataset.workloads.get(record.trace.definition, ())
        ours = record.evidence
        return ours is not None and any(_reaches(each.workload, ours) for each in traces)


def _reaches(workload: Workload, evidence: Evidence) -> bool:
    op = (workload.fib_apply or {}).get("op")
    by_name = CALL_FIELD in (workload.model_extra or {})
    return by_name or (isinstance(op, dict) and completed(op) == evidence.op)
