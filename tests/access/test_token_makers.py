"""A token never has more rights than its maker."""

import re
import tarfile
from threading import Thread

import pytest

import sciencediscovery as sd
from tests.support.browsing import logged_in, text_of
from tests.support.forms import fields_of, link, secret_in
from tests.support.harness import ROOT, Cli
from tests.support.helpers import refused

TOKENS, MEMBERS, USERS = "/admin/access/tokens/", "/admin/access/members/", "/admin/users/"
IN_DEFAULT = {"default reader", "default writer", "default maintainer"}


@pytest.fixture
def made(visit, accounts, orm):
    """Tokens by project and role, that `chemist` made as an admin, an operator and a maintainer of two projects."""
    accounts.create_user("chemist", admin=True, operator=True)
    for project in (orm, accounts.create_project("lab")):
        accounts.add_member("chemist", project, "maintainer")
    accounts.create_project("foreign")
    (chemist := logged_in()).force_login(accounts.get_user("chemist"))
    return {
        name: secret_in(chemist.post(f"{TOKENS}add/", dict(zip(("project", "role"), name.split(" "), strict=True))))
        for name in (*IN_DEFAULT, "lab writer", "foreign reader", " operator")
    }


def stopped(tokens):
    from sciencediscovery.access import rights

    found = set()
    for name, secret in tokens.items():
        try:
            rights.of_token(secret)
        except sd.Error:
            found.add(name)
    return found


def listed(page, tokens):
    return {name for name, secret in tokens.items() if secret[:12] in page}


def test_removal_names_and_revokes_their_tokens_there_and_coming_back_revives_none(visit, accounts, orm, made):
    accounts.set_rights("chemist", admin=False)
    del made["foreign reader"]
    made["command's"] = accounts.create_token(orm, "maintainer")
    made["colleague's"] = secret_in(visit.client.post(f"{TOKENS}add/", {"project": "default", "role": "maintainer"}))
    remove = link(visit(MEMBERS, project="default"), "Remove chemist")
    page = visit(remove)
    assert listed(page, made) == IN_DEFAULT and "1 token with no known maker will keep working" in page
    assert stopped(made) == set()
    visit.client.post(remove, fields_of(page))
    assert listed(visit(MEMBERS), made) == stopped(made) == IN_DEFAULT
    accounts.add_member("chemist", orm, "maintainer")
    assert stopped(made) == IN_DEFAULT


def test_demotion_revokes_only_the_tokens_above_the_new_role(visit, accounts, made):
    accounts.set_rights("chemist", admin=False)
    del made["foreign reader"]
    change = link(visit(MEMBERS, project="default"), "Change role of chemist")
    assert listed(visit(change), made) == {"default maintainer", "default writer"}
    for role, lost in (
        ("writer", {"default maintainer"}),
        ("reader", {"default maintainer", "default writer"}),
        ("maintainer", {"default maintainer", "default writer"}),
    ):
        visit.client.post(change, fields_of(visit(change), role=role))
        assert stopped(made) == lost


def test_losing_a_store_wide_right_revokes_what_needed_it(visit, made):
    change = link(visit(USERS), "Change rights of chemist")
    assert listed(visit(change), made) == set(made)
    for edit, lost in (
        ({"is_superuser": None}, {"foreign reader"}),
        ({"is_operator": None}, {"foreign reader", " operator"}),
        ({"is_active": None}, set(made)),
        ({"is_superuser": "on", "is_operator": "on", "is_active": "on"}, set(made)),
    ):
        visit.client.post(change, fields_of(visit(change), **edit))
        assert stopped(made) == lost


def test_an_admins_tokens_need_no_membership(visit, made):
    remove = link(visit(MEMBERS, project="default"), "Remove chemist")
    assert listed(visit(remove), made) == set()
    visit.client.post(remove)
    assert stopped(made) == set()


@pytest.mark.parametrize("action", ["save", "delete"])
def test_disabling_or_deleting_the_maker_in_djangos_shell_stops_their_tokens(accounts, made, action):
    user = accounts.get_user("chemist")
    user.is_active = False
    getattr(user, action)()
    assert stopped(made) == set(made)


def test_a_request_that_was_under_way_makes_no_token_for_a_removed_member(accounts, orm):
    from sciencediscovery.access.changes import Actor

    accounts.create_user("chemist")
    accounts.add_member("chemist", orm, "maintainer")
    actor = Actor(accounts.get_user("chemist"))
    accounts.remove_member("chemist", orm)
    with refused("ROLE_REQUIRED"):
        accounts.create_token(orm, "reader", by=actor)


def test_a_removal_waits_for_a_token_that_is_being_made_and_revokes_it(accounts, orm, local):
    from sciencediscovery.access.changes import Actor

    accounts.create_user("chemist")
    accounts.add_member("chemist", orm, "maintainer")
    removal = Thread(target=local.backend.store.run, args=[lambda: accounts.remove_member("chemist", orm)])

    class Slow(Actor):
        def log(self, *_arguments, **_details):
            """The token's transaction is open. A removal that did not wait for it would end now, and miss it."""
            removal.start()
            removal.join(1)

    token = accounts.create_token(orm, "reader", by=Slow(accounts.get_user("chemist")))
    removal.join()
    assert stopped({"new": token}) == {"new"}


def test_lists_name_the_maker_or_say_that_none_is_known(visit, accounts, cli, orm, made):
    theirs, unknown = made["default reader"][:12], accounts.create_token(orm, "reader")[:12]
    makers = {token["prefix"]: token["maker"] for token in cli.json("token", "list")}
    assert (makers[theirs], makers[unknown]) == ("chemist", None)
    table = cli("token", "list").stdout
    assert re.search(f"{theirs} .* chemist", table) and re.search(f"{unknown} .* not known", table)
    assert "chemist" in text_of(visit(TOKENS, q=theirs)) and "not known" in text_of(visit(TOKENS, q=unknown))
    assert unknown not in (found := visit(TOKENS, q="chemist")) and theirs in found


@pytest.mark.local_files
def test_a_backup_keeps_the_makers_and_the_log(made, cli, local, tmp_path):
    log = local.audit_log()
    cli("backup", tmp_path / "copy")
    makers = [token["maker"] for token in Cli(data_dir=tmp_path / "copy").json("token", "list")]
    assert makers == ["chemist"] * len(made) and sd.connect(tmp_path / "copy").audit_log() == log


def test_a_token_of_the_first_release_has_no_known_maker(tmp_path):
    with tarfile.open(ROOT / "tests/released/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert [token["maker"] for token in Cli(data_dir=tmp_path / "store").json("token", "list")] == [None]
