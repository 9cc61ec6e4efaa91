"""Who may use the monitor: whoever has the server's password, from the monitor's own pages."""

import base64
import hmac
from urllib.parse import parse_qsl

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp

from flows.monitor.places import PREFIX
from lmcore.report.rendering import render

HOSTS = ("127.0.0.1", "localhost", "[::1]")  # any other name is a page that points its own DNS at us
MAX_FORM_BYTES = 10_000
SESSION_SECONDS = 90 * 86400
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Gate(BaseHTTPMiddleware):
    def __init__(self, app: ASGIApp, password: str) -> None:
        super().__init__(app)
        self.password = password.encode()
        # Browsers send a cookie to every port of a host, so it must not be the password, which can run code.
        self.session = hmac.new(self.password, b"monitor session", "sha256").hexdigest()
        self.cookie = f"lmcore-{hmac.new(self.password, b'cookie name', 'sha256').hexdigest()[:8]}"

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        response = await self._answer(request, call_next)
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    async def _answer(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        host, path = request.headers.get("host", ""), request.scope["path"]
        name, _, port = host.rpartition(":")
        if host not in HOSTS and not (name in HOSTS and port.isdigit()):
            return PlainTextResponse("The monitor answers only as localhost or 127.0.0.1.", 403)
        has_password = self._has_password(request)
        if request.method not in ("GET", "HEAD"):
            # A script sends the password and no origin. A browser always names the origin.
            origin = request.headers.get("origin")
            if origin != f"http://{host}" and (origin or not has_password):
                status = 403 if origin or self._has_session(request) else 401
                return PlainTextResponse("Actions are taken only from the monitor's own pages.", status)
            if (form := await _read_form(request)) is None:
                return PlainTextResponse("The form is too large.", 413)
            request.state.form = form
            if path == f"{PREFIX}/login":
                return self._log_in(form)
            if path == f"{PREFIX}/logout":
                response = RedirectResponse(PREFIX, 303)
                response.delete_cookie(self.cookie, PREFIX)
                return response
        if has_password or self._has_session(request) or path.startswith(f"{PREFIX}/static/"):
            return await call_next(request)
        # A browser gets a form, since a challenge would open its own dialog.
        if "text/html" in request.headers.get("accept", ""):
            return _login_page(f"{path}?{request.url.query}".rstrip("?"), was_wrong=False)
        return PlainTextResponse("Unauthorized", 401, {"WWW-Authenticate": 'Basic realm="lmcore"'})

    def _has_password(self, request: Request) -> bool:
        expected = b"Basic " + base64.b64encode(self.password)
        return hmac.compare_digest(request.headers.get("authorization", "").encode(), expected)

    def _has_session(self, request: Request) -> bool:
        return hmac.compare_digest(request.cookies.get(self.cookie, "").encode(), self.session.encode())

    def _log_in(self, form: dict[str, str]) -> Response:
        wanted = form.get("next", "")
        if not wanted.startswith(f"{PREFIX}/") or wanted.startswith(f"{PREFIX}/log"):
            wanted = PREFIX
        if not hmac.compare_digest(form.get("password", "").strip().encode(), self.password):
            return _login_page(wanted, was_wrong=True)
        response = RedirectResponse(wanted, 303)
        response.set_cookie(self.cookie, self.session, SESSION_SECONDS, path=PREFIX, httponly=True)
        return response


def _login_page(wanted: str, was_wrong: bool) -> Response:
    return HTMLResponse(render("monitor/login.html", next=wanted, was_wrong=was_wrong), 401)


async def _read_form(request: Request) -> dict[str, str] | None:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_FORM_BYTES:
            return None
    return dict(parse_qsl(body.decode(errors="replace")))
