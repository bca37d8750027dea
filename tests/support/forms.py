"""Filling in a page's form as a browser does, with the hidden fields that it was given."""

import html
import re


def fields_of(page, **changes):
    """What the last form of `page` sends. In `changes`, None clears a box."""
    form = page[page.rindex("<form") :]
    fields = {}
    for tag in re.findall("<input[^>]*>", form):
        given = {name: html.unescape(value) for name, value in re.findall(r'(\w+)="([^"]*)"', tag)}
        if given["type"] not in ("checkbox", "radio") or " checked" in tag:
            fields[given["name"]] = given.get("value", "on" if given["type"] == "checkbox" else "")
    return {name: value for name, value in (fields | changes).items() if value is not None}


def link(page, label):
    return re.search(f'href="([^"]*)" aria-label="{label}"', page)[1]


def secret_in(response):
    assert response.status_code == 200 and "no-store" in response.headers["Cache-Control"]
    return re.search(r'class="command"><code>([^<]*)<', response.text)[1]
