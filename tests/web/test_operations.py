"""What is derived from an operation's struct: its handler and its place in the OpenAPI schema."""

import msgspec
import pytest
from django.core.exceptions import ImproperlyConfigured

from sciencediscovery.protocol import Operation
from sciencediscovery.web.handlers import handler_of
from sciencediscovery.web.rest.schema import schema_of


def test_an_operation_without_a_handler_is_named():
    class SetNote(Operation[None]):
        route = "PUT note"

    with pytest.raises(ImproperlyConfigured, match="SetNote"):
        handler_of(SetNote)


def test_two_structs_cannot_share_a_name_in_the_schema():
    with pytest.raises(ImproperlyConfigured, match="Problem"):
        schema_of(msgspec.defstruct("Problem", ["other"]))


def test_the_schema_describes_the_operators_log_as_it_is_sent(server, remote, http):
    remote.delete_run(remote.start_run("a").id)
    entry, *_earlier = http.get(f"{server.url}/api/v1/audit-log").json()["results"]
    schema = http.get(f"{server.url}/api/schema/", params={"format": "json"}).json()

    def resolved(node):
        return schema["components"]["schemas"][node["$ref"].rpartition("/")[2]]

    answer = schema["paths"]["/api/v1/audit-log"]["get"]["responses"]["200"]["content"]["application/json"]
    item = resolved(resolved(answer["schema"])["properties"]["results"]["items"])
    assert set(item["properties"]) == set(entry)
