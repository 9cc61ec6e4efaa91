"""The monitor's addresses, and how it shares a port with Prefect."""

import httpx
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from flows.monitor import pages
from flows.monitor.places import PREFIX
from flows.monitor.security import Gate
from lmcore.base.errors import BusyError, InputError, LmcoreError, explain
from lmcore.report.rendering import asset
from tasks.runtime.prefect_internals import UI_PREFIX

STATIC = {"style.css": "text/css", "monitor.js": "text/javascript"}
RECIPE = f"{PREFIX}/recipes/{{key}}"


def create_monitor(password: str, prefect_url: str) -> Starlette:
    routes = [
        Route(PREFIX, pages.home),
        Route(f"{PREFIX}/", pages.home),
        Route(f"{PREFIX}/login", lambda request: RedirectResponse(PREFIX)),
        Route(f"{PREFIX}/runs/{{id:uuid}}", pages.run),
        Route(RECIPE, pages.recipe),
        Route(f"{RECIPE}/history", pages.history),
        Route(f"{RECIPE}/models", pages.models),
        Route(f"{RECIPE}/models/{{id}}", pages.model),
        Route(f"{RECIPE}/compare", pages.compare),
        Route(f"{RECIPE}/data", pages.data),
        Route(f"{RECIPE}/data/{{version}}/{{part:int}}/{{row:int}}", pages.document),
        Route(f"{RECIPE}/pictures/{{version}}/media/{{file}}/{{group:int}}/{{row:int}}", pages.picture),
        Route(f"{RECIPE}/do/{{action}}", pages.action, methods=["GET", "POST"]),
        Route(f"{PREFIX}/static/{{name}}", _static),
    ]
    kinds = (HTTPException, LmcoreError, OSError, httpx.HTTPError, Exception)
    app = Starlette(
        routes=routes,
        middleware=[Middleware(Gate, password=password)],
        exception_handlers=dict.fromkeys(kinds, _error_page),
    )
    app.state.prefect_url = prefect_url
    return app


def beside(prefect: ASGIApp, monitor: ASGIApp) -> ASGIApp:
    """Return an app that sends the monitor its addresses, and Prefect all others."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        if f"{path}/".startswith(f"{PREFIX}/"):
            await monitor(scope, receive, send)
        elif path.startswith(("/runs/", "/blocks")):
            # Links without the prefix open Prefect's older pages, which answer 404 to whoever is signed out.
            await RedirectResponse(f"{UI_PREFIX}{path}")(scope, receive, send)
        else:
            await prefect(scope, receive, send)

    return app


def _static(request: Request) -> Response:
    if (name := request.path_params["name"]) not in STATIC:
        raise HTTPException(404)
    return Response(asset(name), media_type=STATIC[name], headers={"Cache-Control": "max-age=300"})


def _error_page(request: Request, error: Exception) -> Response:
    status, title, message = 500, "That did not work", explain(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        if status == 404:
            title, message = (
                "Not found",
                "The monitor has no such page." if message == "Not Found" else message,
            )
    elif isinstance(error, InputError | BusyError):
        status, title = 409 if isinstance(error, BusyError) else 400, "That cannot be done"
    back = getattr(request.state, "back", PREFIX)
    return pages.page(request, "message", status_code=status, title=title, message=message, back=back)
