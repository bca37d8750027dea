"""Strategies that spoil good input in one place, and a way to run a check on what they generate."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.mutations import ABSENT, PAYLOADS, changed, places


def fuzz(strategy, check, examples):
    """Call `check` on generated values. They are the same in every run."""

    @settings(max_examples=examples)
    @given(strategy)
    def run(value):
        check(value)

    run()


def one_change(value, replacements=(ABSENT, *PAYLOADS)):
    """A JSON value with one of its parts replaced or removed."""
    return st.builds(changed, st.just(value), st.sampled_from(list(places(value))), st.sampled_from(replacements))


def spliced(content):
    """`content` with a few bytes replaced, removed or added."""
    return st.builds(
        lambda at, cut, new: content[:at] + new + content[at + cut :],
        st.sampled_from(range(len(content))),
        st.integers(0, 4),
        st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"-1", b"\n", b'"', b"1e999", b"\\ud800"]),
    )
