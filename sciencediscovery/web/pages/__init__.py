"""The browser: our Django admin site. An app adds to it in its `admin`, which Django imports at start-up.

**Rows of a table** get a `ModelAdmin`, based on `model_admin.BrowserAdmin`. `access/admin/tokens.py` is a full example.

    @admin.register(Note)
    class NoteAdmin(BrowserAdmin[Note]):
        route = "notes/"
        title = "Notes"
        list_display = fields = ("text", "project")

        def has_view_permission(self, request, obj=None):
            return True

        def get_queryset(self, request):
            return Note.objects.filter(project__in=rights.visible_projects(user_of(request)))

Everything is forbidden until a `has_*_permission` allows it, and a row outside `get_queryset` answers as absent. To let
users add or change rows, give it a `form` and a `save_model` that calls a service. For any other action, add a view in
`get_urls` that asks first with `confirmation.confirm`. The templates are in `web/templates/admin/`, and an app
overrides one in Django's usual place, such as `admin/cas/job/change_list.html`.

**Anything else** is a `@page` view.

    @page("runs/<name:run>/note/", "note", role=Role.READER)
    def note(request: HttpRequest, caller: Caller, run: str) -> HttpResponse:
        return show(request, caller, "versioning/note.html", f"Note on {run}", text=...)

`routing.page` puts the route under `/admin/p/<project>/`, or under `/admin/` if it starts with a slash, and names it
`admin:note`. It asks for a login, passes in the `Caller` for that project, and turns `cas.errors` into an error page.
`methods=("GET", "POST")` accepts forms, and `nav=Nav("Notes", 60)` adds a link to the top bar. The converter `<name:x>`
matches any text, and `<rawpath:x>` a path in a tree, as bytes.

Its template extends `browser/page.html`, and fills the blocks `content`, `actions`, `crumbs` and `head` (for a
stylesheet of its own). `static/browser/base.css` lists the components. The Content-Security-Policy allows no inline
script, `<style>` or `style=`, so draw with SVG attributes or `<meter>`. Also at hand:

- The tags and filters of `templatetags/browser.py`, which need no `load`. `{% preview ref name %}` shows a stored file,
  `{% message value %}` a message of any dialect, and `{% json value %}` any value.
- `links`, for the URLs of runs, turns, files and objects.
- `paging.by_number`, with `browser/parts/pager.html`.
- `parts.part`, which lets the rest of a page render when one object is damaged.

`show` writes NUL and lone surrogates as visible escapes, wherever they are on the page.

In either case, say who may use the new routes in `tests/access/test_every_route.py`. `tests/support/browsing.py` has a
logged-in client and a real browser.
"""
