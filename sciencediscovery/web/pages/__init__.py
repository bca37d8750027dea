"""The version browser: the pages of the Django admin.

To add a page, add a module to `pages/`. It is found by itself.

    @page("jobs/<int:number>/", "job", role=Role.READER)
    def job(request: HttpRequest, caller: Caller, number: int) -> HttpResponse:
        return show(request, caller, "admin/job.html", f"Job {number}", job=...)

`routing.page` puts the route under `/admin/p/<project>/`, or under `/admin/` if it starts with a slash, and names it
`admin:job`. It asks for a login, hands over the `Caller` in that project, and turns `cas.errors` into an error page.
`methods=("GET", "POST")` lets forms in, and `nav=Nav("Jobs", 60)` adds a link to the top bar. The converters
`<name:x>` (any text) and `<rawpath:x>` (a tree path, as bytes) carry what a URL cannot.

A template extends `browser/page.html`, and fills the blocks `content`, `actions`, `crumbs` and `head` (for a stylesheet
of its own in `static/browser/`). `static/browser/base.css` lists the components. The tags and filters of
`templatetags/browser.py` need no `load`. `links` makes the URLs of runs, turns, files and objects, and `paging.paged`
goes with `browser/parts/pager.html`. The Content-Security-Policy allows no inline script, `<style>` or `style=`:
draw with SVG attributes or `<meter>`. `show` makes NUL and lone surrogates visible, wherever they are on the page.

`{% preview ref name %}` shows a stored file, `{% message value %}` a message of any dialect, and `{% json value %}` any
value. `reading.part` keeps damage to one part of a page.

`tests/support/browsing.py` has a logged-in client and a real browser.
"""
