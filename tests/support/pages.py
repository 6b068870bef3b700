"""Opening a report in the browser, and reading it once it is drawn."""

from support.saved_runs import command


def open_report(page, folder, *runs, at=""):
    assert command("report", *runs, "--out", folder / "report.html") == 0
    page.goto(f"{(folder / 'report.html').as_uri()}#{at}")


def open_episode(page, folder, transcript, at=""):
    (folder / "episode.jsonl").write_text(transcript.model_dump_json())
    open_report(page, folder, folder / "episode.jsonl", at=at)


def drawn(page, selector):
    page.wait_for_selector("#players[aria-busy=false]")
    return page.locator(selector)


def texts(page, selector):
    return drawn(page, selector).all_text_contents()


def is_in_view(page, selector):
    box = drawn(page, selector).first.bounding_box()
    return all(0 <= box[at] <= page.viewport_size[size] - box[size] for at, size in (("x", "width"), ("y", "height")))
