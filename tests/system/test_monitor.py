"""The monitor's pages and actions, and Prefect's buttons, in a real browser against `lmcore serve`."""

import json
import os
import re
import socket
import subprocess
import threading

import pytest
import uvicorn
from playwright.sync_api import expect

import lmcore
from flows.monitor.app import create_monitor
from lmcore.report import journal
from lmcore.storage.store import Store

from serving import SECRET
from support import LMCORE, sentences, wait_for, words_of, write_jsonl, write_picture, write_recipe

HOSTILE = "<script>document.title='owned'</script> <img src=/seen.png> ![x](/seen.png) {{ 7 * 7 }} <unk>"
PHONE = {"width": 360, "height": 740}


class Watched:
    """Three nights of watched.yaml: a first model, a better one, and one that a bad rate wrecked."""

    def __init__(self, serving):
        self.serving, self.data, self.output = (
            serving,
            *(serving.watched.parent / name for name in ("data", "out")),
        )
        write_jsonl(self.data / "<b>a.jsonl", [HOSTILE, f"The token is {SECRET}.", *sentences(200)])
        with write_jsonl(self.data / "b.jsonl", ["tiny", *sentences(100, 199)]).open("a") as file:
            file.write("{broken\n")
        self.first = self.night("optimizer.lr=0.003")
        self.better = self.night("optimizer.lr=0.01", "train.steps=12", name="<i>longer</i>", new=30)
        self.wrecked = self.night("optimizer.lr=30")
        self.url = re.search(r"/lmcore/recipes/watched-\w+", serving.get("/lmcore").text)[0]

    def night(self, *overrides, name=None, new=0):
        if new:
            write_jsonl(self.data / "c.jsonl", sentences(new, 1000))
        return lmcore.run(self.serving.watched, overrides=overrides, name=name)["training"]["id"]

    @property
    def model(self):
        return (self.output / "model").resolve().parent.name


@pytest.fixture(scope="module")
def watched(serving):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATA_TOKEN", SECRET)
        patch.setattr("lmcore.training.metrics.plot", lambda rows: b"")  # which takes longer than these runs
        return Watched(serving)


def report_of(watched):
    return words_of((watched.output / "report.html").read_text())


def shows(page, *texts):
    for text in texts:
        expect(page.locator("main")).to_contain_text(text)


def confirm(page, button, *promises):
    shows(page, *promises)
    page.get_by_role("button", name=button, exact=True).click()


def test_a_printed_link_leads_through_the_login_which_serves_prefect_too(serving, watched, signed_out):
    page, entry = signed_out, journal.read(Store(watched.output), journal.files(Store(watched.output)))[-1]
    page.goto(f"{serving.url}/lmcore/runs/{entry.id}")
    for password in ("lmcore:wrong", f" {serving.password} "):
        page.get_by_label("Paste the line").fill(password)
        page.keyboard.press("Enter")
        shows(page, "That is not the password" if "wrong" in password else "+301 documents, new model")
    assert serving.password.partition(":")[2] not in json.dumps(page.context.cookies())
    page.get_by_role("link", name="Prefect", exact=True).click()
    page.get_by_role("link", name="Deployments").first.click()
    expect(page.get_by_text("watched").first).to_be_visible()

    page.goto(f"{serving.url}/lmcore")
    page.get_by_role("button", name="Sign out").click()
    shows(page, "Sign in")
    page.wait_for_timeout(300)
    (run,) = serving.api("flow_runs/filter", {"limit": 1})
    page.goto(f"{serving.url}/runs/flow-run/{run['id']}")
    expect(page).to_have_url(re.compile("/v2/login"))
    page.locator("input[type=password]").fill(serving.password)
    page.keyboard.press("Enter")
    expect(page.get_by_text(run["name"]).first).to_be_visible()
    page.goto(f"{serving.url}{watched.url}/models")
    shows(page, "Each training run")


def test_home_and_a_recipe_tell_what_happened_night_by_night(serving, watched, page):
    first = page.locator("main section").first
    expect(page.locator("main .notice", has_text="watched")).to_contain_text("the new model was not promoted")
    expect(first).to_have_class(re.compile("notice"))
    card = page.get_by_role("region", name="watched")
    expect(card).to_contain_text(re.compile(r"Documents\s*331.*Next run.*in 1[12] h", re.DOTALL))
    expect(card.get_by_role("img")).to_have_count(2)

    card.get_by_role("link", name="watched").click()
    shows(page, "Shorter than clean.min_chars", "An exact copy", "A broken record", "Lengths", "Vocabulary")
    shows(page, "Generated samples", "Current model", "<i>longer</i>")
    page.get_by_role("link", name="History").click()
    expect(page.locator(".history li")).to_have_text(
        [
            re.compile(r"Not promoted.*It is [\d,]+% worse", re.DOTALL),
            re.compile(r"\+30 documents, model [\d.]+% better.*New docs: c.jsonl", re.DOTALL),
            re.compile("new model.*better than its start", re.DOTALL),
        ]
    )

    page.get_by_role("link", name="Models").click()
    for id in (watched.first, watched.better):
        page.get_by_role("checkbox", name=id).press("Space")
    page.get_by_role("button", name="Compare").press("Enter")
    expect(page.get_by_role("row", name="optimizer.lr")).to_have_text(re.compile(r"0\.003\s*0\.01"))
    expect(page.get_by_role("row", name="train.seed")).to_have_count(0)
    expect(page.get_by_role("figure", name="Training loss").locator(".series path")).to_have_count(2)


def test_documents_can_be_paged_and_searched(serving, watched, page):
    page.goto(f"{serving.url}{watched.url}/data")
    expect(page.locator(".document .text").first).to_have_text(HOSTILE)
    shows(page, "1–20 of 331", "The token is ***.")
    page.get_by_role("link", name="Next").click()
    shows(page, "21–40 of 331", "<b>a.jsonl, line 21")

    page.get_by_label("Which documents").select_option("dropped")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".document")).to_have_count(3)
    page.get_by_label("Search").fill("DOCUMENT 199 ")
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_have_text("Document 199")
    shows(page, "b.jsonl, line 2", "An exact copy of another document")
    page.locator(".stayed").get_by_role("link", name="<b>a.jsonl, line 202").click()
    expect(page.locator(".text")).to_have_text(sentences(1, 199))

    page.goto(f"{serving.url}{watched.url}/data?q=nowhere")
    shows(page, "No document matches")


def test_a_search_that_runs_out_of_time_goes_on_by_itself(serving, watched, browser, monkeypatch):
    monkeypatch.setenv("LMCORE_HOME", str(serving.home))
    monkeypatch.setattr("flows.monitor.pages.SEARCH_SECONDS", 0)  # so each answer has one match at most
    server = uvicorn.Server(uvicorn.Config(create_monitor("a:b", ""), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        page = browser.new_page(extra_http_headers={"Authorization": "Basic YTpi"})
        page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}{watched.url}/data?q=says+that+10")
        numbers = [10, *range(100, 110), *range(1000, 1030)]
        for shown in (numbers[:20], numbers[20:40], numbers[40:]):
            expect(page.locator(".text")).to_have_text([sentences(1, number)[0] for number in shown])
            shows(page, "Searched")
            if shown[1:]:
                page.get_by_role("link", name="Next").click()
        expect(page.get_by_role("link", name="Next")).to_have_count(0)
        page.close()
        server.should_exit = True
        thread.join()


def test_a_run_by_hand_shows_with_its_pictures(serving, page, tmp_path):
    for number in range(3):
        write_picture(tmp_path / f"pictures/{number}.png", number)
    keys = {"sources": {}, "vision": {"path": "pictures", "size": 64}, "split": {"validation": 0}}
    subprocess.run([LMCORE, "prepare", write_recipe(tmp_path, "photos", **keys)], env=serving.env, check=True)
    card = page.get_by_role("region", name="photos")
    expect(card).to_contain_text("+3 documents")  # with no reload
    card.get_by_role("link", name="photos").click()
    shows(page, "There is no model yet")
    page.get_by_role("link", name="Data", exact=True).click()
    for _ in ("monitor", "report"):
        expect(page.get_by_alt_text("What the model sees")).to_have_count(3)
        page.wait_for_load_state()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [64] * 3
        page.goto((tmp_path / "out/report.html").as_uri())


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_fits_a_phone_and_shows_users_text_as_text(serving, watched, page, scheme):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: "seen.png" in request.url and errors.append(request.url))
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme=scheme)
    (entry,) = journal.read(Store(watched.output), journal.files(Store(watched.output))[1:2])
    paths = [
        "",
        "/history",
        "/data",
        "/models",
        f"/models/{watched.better}",
        "/do/run",
        "/do/roll-back",
        "/no",
    ]
    paths.append(f"/compare?run={watched.first}&run={watched.better}")
    paths = ["/lmcore", f"/lmcore/runs/{entry.id}", *(watched.url + path for path in paths)]
    for address in [*(serving.url + path for path in paths), (watched.output / "report.html").as_uri()]:
        assert page.goto(address).status == (404 if address.endswith("/no") else 200)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], address
        heights = page.evaluate(
            "[...document.querySelectorAll('svg text')].map(t => t.getBoundingClientRect().height)"
        )
        assert min(heights, default=11) >= 11, address
        red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red > 128) == (scheme == "light")
        assert "owned" not in page.title() and not page.locator("main script, main i:not([style])").count()
        assert SECRET not in page.content()
    shows(page, HOSTILE)
    assert errors == []


def test_no_other_origin_host_or_path_gets_anywhere(serving, watched, page):
    act, cookie = f"{watched.url}/do/promote?target={watched.wrecked}", page.context.cookies()[0]
    session = {"Cookie": f"{cookie['name']}={cookie['value']}"}
    assert serving.get("/lmcore", auth=None, headers=session).status_code == 200
    for method, path, options, status in [
        ("GET", "/lmcore", {"auth": None}, 401),
        ("GET", f"{watched.url}/data", {"auth": ("lmcore", "wrong")}, 401),
        ("POST", act, {"auth": None, "headers": {"Origin": serving.url}}, 401),
        ("POST", act, {"headers": {"Origin": "http://127.0.0.1:1"}}, 403),
        ("POST", act, {"headers": {"Origin": "null"}}, 403),
        ("POST", act, {"auth": None, "headers": session}, 403),
        ("POST", act, {"headers": {"Host": "other.example", "Origin": "http://other.example"}}, 403),
        ("GET", "/lmcore", {"headers": {"Host": "127.0.0.1.other.example:80"}}, 403),
        ("POST", act, {"data": {"premise": "another model"}}, 409),
        ("POST", f"{watched.url}/do/promote?target=../runs/{watched.wrecked}", {}, 400),
        ("GET", f"{watched.url}/compare?run=../runs/{watched.first}", {}, 404),
        ("GET", f"{watched.url}/data/..%2F../0/0", {}, 404),
        ("GET", f"{watched.url}/pictures/{lmcore.Dataset.open(watched.output).id}/media/..%5Cx/0/0", {}, 400),
        ("GET", "/lmcore/recipes/..%2F..%2Fetc", {}, 404),
        ("GET", "/lmcore/static/report.html", {"auth": None}, 404),
    ]:
        assert serving.get(path, method, **options).status_code == status, (path, options)
    assert watched.model == watched.better
    form = {"password": serving.password, "next": "//other.example/lmcore/"}
    assert serving.get("/lmcore/login", "POST", data=form).headers["location"] == "/lmcore"


def test_promoting_and_rolling_back_say_what_they_will_do_and_did(serving, watched, page):
    page.locator(".notice", has_text="watched").get_by_role("link", name="Promote it anyway").click()
    confirm(page, "Promote", f"Run {watched.wrecked}", "in place of run <i>longer</i>", "worse than")
    shows(page, f"The model is now run {watched.wrecked}, in place of run {watched.better}.")
    expect(page.get_by_text("The new model was not promoted")).to_have_count(0)
    assert watched.model == watched.wrecked

    page.get_by_role("link", name="Roll back the model").click()
    confirm(page, "Roll back", "Run <i>longer</i>", "becomes the model again")
    shows(page, "Model rolled back")
    assert watched.model == watched.better

    newest = lmcore.Dataset.open(watched.output).id
    page.get_by_role("link", name="Roll back the dataset").click()
    confirm(page, "Roll back", f"in place of {newest}")
    shows(page, "Dataset rolled back", "and not on the current one")
    assert lmcore.Dataset.open(watched.output).manifest.sources["docs"].kept == 301
    assert "Dataset rolled back" in (watched.output / "report.html").read_text()
    expect(page.get_by_role("link", name="Roll back the dataset")).to_have_count(0)
    page.goto(f"{serving.url}{watched.url}/do/roll-back-dataset")
    shows(page, "That cannot be done", "there is none to return to")


def test_a_held_version_is_accepted(serving, watched, page):
    (watched.data / "b.jsonl").unlink()
    before = os.readlink(watched.output / "dataset")
    serving.ask_for("prepare", recipe="watched")
    notice = page.locator(".notice", has_text="watched: the new data was held back")
    notice.get_by_role("link", name="Accept the loss").click()
    assert os.readlink(watched.output / "dataset") == before
    confirm(
        page, "Accept the loss", "docs has lost 23% of its documents (301 to 232)", "Removed docs: b.jsonl"
    )
    expect(page.get_by_role("heading", level=1)).to_contain_text("−69 documents")
    notices, _, history = words_of(serving.get(watched.url).text).partition("Latest runs")
    assert "held back" not in notices and "Loss accepted" in history


def test_a_night_with_a_wrong_recipe_is_in_the_history_and_can_be_dismissed(serving, watched, page):
    right = serving.watched.read_text()
    serving.watched.write_text(right.replace('"train"', '"trian"'))
    shows(page, "watched: the recipe is wrong", "Did you mean 'train'?")
    serving.end_of(serving.ask_for("prepare", recipe="watched", overrides=["workers=1"]))
    wait_for(lambda: "'trian'" in report_of(watched).partition("Documents")[0])
    assert "\\n" not in report_of(watched)
    serving.watched.write_text(right)
    notice = page.locator(".notice", has_text="watched: the run failed")
    notice.get_by_role("link", name="Run again").click()
    shows(page, "publishes the dataset", "the same overrides as before: workers=1")
    page.go_back()
    notice.get_by_role("link", name="Dismiss").click()
    confirm(page, "Dismiss", "stay as they are")
    shows(page, "Notice dismissed")
    expect(page.locator(".notice.bad")).to_have_count(0)
    expect(page.locator(".history li", has_text="Failed")).to_contain_text("unknown key 'trian'")


def test_a_paused_schedule_shows(serving, watched):
    deployment = serving.api("deployments/name/pipeline/watched")["id"]
    serving.api(f"deployments/{deployment}/pause_deployment", {})
    wait_for(lambda: "but that is paused" in serving.get(watched.url).text)
    serving.api(f"deployments/{deployment}/resume_deployment", {})


def test_a_double_click_starts_one_run(serving, watched):
    address = re.search(r"/lmcore/recipes/nightly-\w+", serving.get("/lmcore").text)[0]
    first, second = (serving.get(f"{address}/do/run", "POST", data={"form": "one"}) for _ in range(2))
    assert first.headers["location"] == second.headers["location"]
    assert serving.end_of(first.headers["location"].rpartition("/")[2])["type"] == "COMPLETED"


def test_run_now_then_cancel_retry_cancel_retry_pause_and_resume(serving, watched, page):
    recipe = json.loads(serving.watched.read_text())
    recipe["train"] |= {"steps": 1_000_000, "checkpoint_every": 1_000_000, "eval_every": 1_000_000}
    serving.watched.write_text(json.dumps(recipe))
    model = watched.model
    page.get_by_role("region", name="watched").get_by_role("link", name="Run now").click()
    confirm(page, "Run now", "redoes only what changed, trains")
    page.wait_for_url(re.compile("/lmcore/runs/"))
    run = page.url.rpartition("/")[2]
    page.evaluate("window.wasNotReloaded = true")
    shows(page, "Publish", "of 1,000,000", " left", "tokens a second")
    expect(page.get_by_role("figure", name="Loss").locator(".series path")).to_have_count(1)
    step = page.locator("progress").get_attribute("value")
    expect(page.locator("progress")).not_to_have_attribute("value", step)
    assert page.evaluate("window.wasNotReloaded")
    folder = watched.output / "runs" / journal.find(Store(watched.output), run).runs[0]

    def stops_as(state):
        """Return the step that it saved at."""
        wait_for(lambda: not serving.process_of(run))
        wait_for(lambda: serving.api(f"flow_runs/{run}")["state_name"] == state)
        steps = len((folder / "metrics.jsonl").read_text().splitlines())
        assert max(folder.glob("checkpoints/*")).name == f"step-{steps:08}.pt"
        return steps

    def press_in_prefect(item, button):
        page.goto(f"{serving.url}/runs/flow-run/{run}")
        page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name=item).click()
        with page.expect_response(re.compile("set_state|resume")):
            page.get_by_role("dialog").or_(page.get_by_role("alertdialog")).get_by_role(
                "button", name=button
            ).click()
        page.goto("about:blank")  # its graph is costly to draw

    def resumes_from(step):
        wait_for(lambda: any(f"resumed from step {step:,}" in line for line in serving.log_of(run)))
        wait_for(lambda: len((folder / "metrics.jsonl").read_text().splitlines()) > step)

    page.get_by_role("link", name="Cancel").click()
    confirm(page, "Cancel the run", "saves its step and stops")
    shows(page, "The run was cancelled")
    step = stops_as("Cancelled")
    for item, button, state in (("Cancel", "Cancel Flow Run", "Cancelled"), ("Pause", "Pause", "Suspended")):
        press_in_prefect("Retry", "Retry")
        resumes_from(step)
        press_in_prefect(item, button)
        step = stops_as(state)
    page.goto(serving.url + watched.url)
    wait_for(lambda: serving.get(f"{watched.url}/do/resume?target={run}").is_success)
    page.locator(".notice", has_text="The run is paused").get_by_role("link", name="Resume").click()
    confirm(page, "Resume", "carries on from the step")
    resumes_from(step)

    queued = serving.ask_for("prepare", recipe="watched")
    wait_for(lambda: "Waiting to start" in serving.get("/lmcore").text)
    assert serving.get(f"{watched.url}/do/cancel?target={queued}", "POST").status_code == 303
    assert serving.end_of(queued)["type"] == "CANCELLED"

    # A run that is cancelled while it is paused has no process to say so.
    paused = {"type": "PAUSED", "name": "Suspended", "state_details": {"pause_reschedule": True}}
    serving.api(f"flow_runs/{run}/set_state", {"state": paused})
    stops_as("Suspended")
    page.get_by_role("link", name="Cancel").click()
    confirm(page, "Cancel the run")
    shows(page, "The run was cancelled")
    wait_for(lambda: serving.api(f"flow_runs/{run}")["name"] == "watched: Cancelled")

    def trainings():
        tasks = serving.api("task_runs/filter", {"flow_runs": {"id": {"any_": [run]}}})
        return [task["state_name"] for task in tasks if task["name"] == "train"]

    wait_for(lambda: trainings() == ["Cancelled"] * 4)
    log = serving.log_of(run)
    assert all(line.startswith("20 ") for line in log), log  # INFO
    assert any(
        re.search(r"Train: step 1 of 1,000,000, loss [\d.]+, [\d,]+ tokens a second", line) for line in log
    )
    assert watched.model == model
