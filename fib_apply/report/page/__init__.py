"""`fib-apply report visualize`: a dataset as one self-contained HTML page."""

import base64
import hashlib
from collections import Counter
from importlib import resources
from pathlib import Path

import jinja2
import markupsafe
import orjson

from fib_apply.data.reader import collector_paused
from fib_apply.report import text
from fib_apply.report.boards import Board
from fib_apply.report.contents import ReportContents
from fib_apply.report.page import measurements
from fib_apply.report.page.hotspots import Hotspots
from fib_apply.report.page.profiles import profiles_of
from fib_apply.report.reach import Reach

_SCRIPTS = ("common.js", "view.js", "tables.js", "chart.js", "plot.js", "pages.js")


@collector_paused()
def render(root: Path, title: str, gpu_model: str | None = None, all_shipped: bool = False) -> str:
    contents = ReportContents(root, gpu_model, all_shipped)
    survey, explainer, boards = contents.survey, contents.explainer, contents.boards
    dataset = survey.dataset
    by_definition: dict[str, list[Board]] = {
        name: [] for name in sorted({*dataset.definitions, *dataset.workloads, *dataset.solutions})
    }
    for board in boards:
        by_definition.setdefault(board.scope.definition, []).append(board)
    script = "\n".join(map(_asset, _SCRIPTS))
    page = _environment().get_template("page.html")
    return page.render(
        title=title,
        made=f"{contents.made:%Y-%m-%d %H:%M} UTC",
        gpu_model=explainer.gpu_model,
        elsewhere=bool(gpu_model),
        dataset=dataset,
        definitions=contents.definitions,
        boards=boards,
        origins=contents.origins,
        only_shipped=survey.is_shipped,
        by_definition=by_definition,
        freshness_counts=Counter(r.freshness.partition(":")[0] for b in boards for r in b.records),
        reach=Reach(dataset),
        hotspots=Hotspots(explainer, contents.records),
        profiles=profiles_of(survey, boards).values(),
        measurements=measurements.packed(contents),
        style=markupsafe.Markup(_asset("page.css")),
        script=markupsafe.Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files(__name__) / "templates" / name).read_text(encoding="utf-8")


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: text.visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"ratio": text.ratio, "duration": text.duration}
    environment.globals["route"] = text.route
    environment.policies["json.dumps_function"] = lambda value, **_: orjson.dumps(value).decode()
    return environment
