"""The monitor's pages. Each reads an output's records afresh, and fills a template."""

import functools
import threading
from contextlib import suppress
from typing import Any, TypeVar, get_args
from uuid import UUID, uuid4

import httpx
from prefect import get_client
from prefect.exceptions import ObjectNotFound
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from flows.entries import entry_of
from flows.monitor import places
from flows.monitor.actions import ACTIONS, can_cancel
from flows.monitor.places import Place
from flows.monitor.status import status_of
from lmcore.base.errors import DamagedError, InputError
from lmcore.base.settings import flatten
from lmcore.commands.runs import differences_between, scores_on_shared_text
from lmcore.dataset.catalog import MediaPlace
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.versions import has_version
from lmcore.report import journal
from lmcore.report.browsing import Browser, Query
from lmcore.report.charts import COLOURS
from lmcore.report.curves import overlaid_charts
from lmcore.report.overview import Overview, TrainingRun
from lmcore.report.preview import thumbnail
from lmcore.report.rendering import render
from lmcore.runs.run import all_runs
from lmcore.storage import layout

ROWS, DOCUMENTS = 30, 20  # on a page
SEARCH_SECONDS = 0.15  # after which a page shows what it has, and goes on from there
MAX_QUERY_CHARS = 200

T = TypeVar("T")

_acting = threading.Lock()
_last_done: dict[str, str] = {}  # the form that was last confirmed, and the page that it led to


def page(
    request: Request, template: str, place: Place | None = None, /, status_code: int = 200, **values: Any
) -> Response:
    values |= {"prefect": request.app.state.prefect_url, "max_compared": COLOURS}
    if place:
        values |= {"place": place, "base": place.url}
    return HTMLResponse(render(f"monitor/{template}.html", **values), status_code)


def home(request: Request) -> Response:
    statuses = sorted(
        map(status_of, places.all_places()),
        key=lambda status: (not status.needs_a_person, not status.under_way),
    )
    return page(request, "home", statuses=statuses)


def recipe(request: Request) -> Response:
    place = _place(request)
    status = status_of(place)
    newest = status.output.entries[:1] if status.is_readable else []
    done = next((entry for entry in newest if entry.id == request.query_params.get("done")), None)
    return page(request, "recipe", place, status=status, done=done)


def history(request: Request) -> Response:
    place = _place(request)
    names, paging = _paged(request, journal.files(place.store))
    return page(request, "history", place, entries=journal.read(place.store, names), **paging)


def models(request: Request) -> Response:
    place = _place(request)
    output = Overview(place.store)
    runs, paging = _paged(request, all_runs(place.store)[::-1])
    return page(request, "models", place, runs=list(map(output.described, runs)), **paging)


def model(request: Request) -> Response:
    place = _place(request)
    output = Overview(place.store)
    shown = _training_run(output, request.path_params["id"])
    settings = sorted(flatten(shown.run.record.recipe or shown.run.record.settings))
    return page(request, "model", place, output=output, shown=shown, settings=settings)


def compare(request: Request) -> Response:
    place, ids = _place(request), list(dict.fromkeys(request.query_params.getlist("run")))
    if not 1 <= len(ids) <= COLOURS:
        raise InputError(f"Tick from one to {COLOURS} of the training runs to compare them.")
    output = Overview(place.store)
    shown = sorted((_training_run(output, id) for id in ids), key=lambda one: one.run.created)
    runs = [one.run for one in shown]
    differences = differences_between(runs)
    return page(
        request,
        "compare",
        place,
        runs=shown,
        differences=differences,
        keys=sorted({key for of_run in differences for key in of_run}),
        shared=scores_on_shared_text(runs) if runs[1:] else None,
        overlaid=overlaid_charts(runs),
    )


def run(request: Request) -> Response:
    id: UUID = request.path_params["id"]
    found = places.find_entry(str(id))
    flow_run, flow = None, ""
    # Prefect knows of a run that is in no journal yet, or that this visitor has just cancelled.
    if not found or (found[1].state == "running" and "cancelled" in request.query_params):
        with get_client(sync_client=True) as client, suppress(ObjectNotFound, httpx.HTTPError):
            flow_run = client.read_flow_run(id)
            flow = "" if found else client.read_flow(flow_run.flow_id).name
    if not found and flow_run:
        of_recipe = [
            place for place in places.all_places() if place.file == flow_run.parameters.get("recipe")
        ]
        if of_recipe and flow in get_args(journal.Command):
            found = of_recipe[0], entry_of(flow_run, flow)
    if not found and flow_run and flow_run.state:  # a recipe's first run by hand, which has no output yet
        is_over = flow_run.state.is_final()
        title = flow_run.state.name if is_over else "The run is starting"
        message = flow_run.state.message if is_over else "It shows here once it has made its output."
        return page(
            request, "message", title=title, message=message or "", back=places.PREFIX, is_live=not is_over
        )
    if not found:
        raise HTTPException(404, "No output that the monitor knows has this run. It may have been removed.")
    place, entry = found
    state = flow_run.state if flow_run else None
    is_stopping = (
        entry.state == "running" and state is not None and (state.is_cancelling() or state.is_paused())
    )
    is_live = entry.state in ("running", "waiting", "paused")
    return page(
        request,
        "run",
        place,
        entry=entry,
        output=Overview(place.store),
        is_stopping=is_stopping,
        can_cancel=is_live and not is_stopping and can_cancel(place, entry.id),
    )


def data(request: Request) -> Response:
    place, given = _place(request), request.query_params
    if not (version := Overview(place.store, 10).version):
        return page(
            request, "data", place, version=None, why="They show here once a run has published a dataset."
        )
    show, _, reason = given.get("show", "kept").partition(":")
    query = Query(
        "all" if show == "all" else "kept" if show == "kept" else "dropped",
        reason or given.get("reason", ""),
        given.get("source", ""),
        given.get("q", "").strip()[:MAX_QUERY_CHARS],
    )
    start = _number(request, "start", 0)
    size = min(DOCUMENTS, _number(request, "size", DOCUMENTS) or 1)
    try:
        browser = Browser(place.store, _dataset(place.output, version.id))
        found = browser.page(query, _number(request, "from", start), size, SEARCH_SECONDS)
    except DamagedError as error:  # as is usual after an upgrade
        return page(request, "data", place, version=None, why=str(error))
    paging = {"start": start, "size": size, "page_size": DOCUMENTS}
    return page(request, "data", place, version=version, query=query, found=found, **paging)


def document(request: Request) -> Response:
    place, names = _place(request), request.path_params
    shown = Browser(place.store, _version(place, names["version"])).document(names["part"], names["row"])
    return page(request, "document", place, shown=shown, version=names["version"])


def picture(request: Request) -> Response:
    names = request.path_params
    where = MediaPlace(f"media/{names['file']}", names["group"], names["row"])
    jpeg = thumbnail(_version(_place(request), names["version"]), where)
    return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})


def action(request: Request) -> Response:
    """Show what an action will do, or once that is confirmed, do it."""
    place = _place(request)
    if not (propose := ACTIONS.get(request.path_params["action"])):
        raise HTTPException(404)
    target = request.query_params.get("target", "")
    if request.method != "POST":
        return page(request, "confirm", place, proposal=propose(place, target), form_id=uuid4())
    form_id = request.state.form.get("form") or str(uuid4())
    with _acting:
        if form_id in _last_done:  # a double click
            return RedirectResponse(_last_done[form_id], 303)
        proposal = propose(place, target)
        if request.state.form.get("premise", proposal.premise) != proposal.premise:
            raise HTTPException(409, "The output has changed since you were asked, so nothing was done.")
        address = proposal.carry_out()
        _last_done.clear()
        _last_done[form_id] = address
    return RedirectResponse(address, 303)


def _place(request: Request) -> Place:
    if not (place := places.find_place(request.path_params["key"])):
        raise HTTPException(404, "The monitor knows no such recipe. It may no longer be served.")
    request.state.back = place.url
    return place


def _training_run(output: Overview, id: str) -> TrainingRun:
    if not (shown := output.training_run(id)):
        raise HTTPException(404, "This output has no such training run.")
    return shown


def _version(place: Place, id: str) -> Dataset:
    if not (layout.VERSION_ID.fullmatch(id) and has_version(place.store, id)):
        raise HTTPException(404, "That version of the dataset is no longer kept.")
    return _dataset(place.output, id)


# A version never changes, and a large one is slow to open.
_dataset = functools.lru_cache(maxsize=4)(Dataset.open)


def _number(request: Request, name: str, default: int) -> int:
    text = request.query_params.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 16 else default


def _paged(request: Request, items: list[T]) -> tuple[list[T], dict[str, Any]]:
    pages = max(1, -(-len(items) // ROWS))
    number = min(pages, _number(request, "page", 1) or 1)
    return items[(number - 1) * ROWS : number * ROWS], {"page": number, "pages": pages}
