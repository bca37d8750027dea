"""schemathesis makes requests from the OpenAPI schema, valid and invalid, and sends them to gunicorn."""

import httpx
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from cas import framing
from tests.support.harness import Server
from tests.support.routes import fill

TAG = "ab12ab12ab12"

schemathesis.serializer.alias(["application/x-tar", framing.MEDIA_TYPE], "application/octet-stream")


def test_no_request_that_the_schema_suggests_fails_the_server(data_dir, work, scale):
    with Server(data_dir) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        known = fill(server.connect(), work, TAG)
        real = {"run": TAG, "turn": 0, "digest": known["step"]["digest"], "artifact": TAG, "job": known["job"]}
        tokens = {role: {"Authorization": f"Bearer {server.token(role=role)}"} for role in ("maintainer", "operator")}
        schema = schemathesis.openapi.from_dict(http.get("/api/schema/?format=json").json())
        operations, failures, served = [found.ok() for found in schema.get_all_operations()], {}, set()

        def send(case, is_real):
            # Most made-up names would end at the first look-up.
            chosen = {name: value for name, value in real.items() if is_real} | {"project": "default"}
            case.path_parameters = {name: chosen.get(name, value) for name, value in case.path_parameters.items()}
            role = "maintainer" if "{project}" in case.path else "operator"
            response = case.call(base_url=server.url, headers=tokens[role])
            served.add(response.status_code)
            if response.status_code >= 500:
                failures[case.operation.label] = (response.request.url, case.body)

        for operation in operations:
            cases = st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))
            limited = settings(max_examples=scale(3, 60), phases=[Phase.generate])
            limited(given(cases, st.sampled_from([True, True, False]))(send))()
        assert not failures, server.output
        assert len(operations) > 70 and served >= {200, 400, 404}
