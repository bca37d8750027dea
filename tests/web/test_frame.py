"""What all pages share."""

from django.test import Client

from tests.support.browsing import logged_in


def test_pages_need_a_login_and_forbid_inline_scripts(visit):
    stranger = Client(headers={"host": "localhost"})
    assert stranger.get("/admin/p/default/runs/")["Location"].startswith("/admin/login/")
    for response in (stranger.get("/admin/login/"), visit.client.get("/admin/")):
        assert response.status_code == 200
        assert "default-src 'none'; script-src 'self'; style-src 'self';" in response["Content-Security-Policy"]


def test_a_refusal_is_a_page_with_its_code(visit):
    assert "PAGE_NOT_FOUND" in visit("/admin/nowhere/", 404)
    assert "INVALID_REF" in visit("objects/data/nonsense/download", 400)
    assert "PROJECT_NOT_FOUND" in visit("objects/data/nonsense/download", 404, client=logged_in("operator"))


def test_the_theme_switch_lasts(tab):
    tab.locator(".menu.right summary").click()
    tab.get_by_role("button", name="Light or dark").click()
    tab.reload()
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 23)"
    assert not tab.complaints
