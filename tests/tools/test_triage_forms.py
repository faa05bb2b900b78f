"""Every sample keeps its verdict in every form, and no mixing or cutting makes a verdict wrong."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_forms import (
    BYTE_FORMS,
    CSV_FORMS,
    EXPECTED,
    LOGS,
    TEXT_FORMS,
    by_frame,
    by_line,
    interleave,
    sample,
    single_tracebacks,
)

from fxlab.tools.triage import line_patterns, log_file, triage

pytestmark = pytest.mark.fast

SINGLES = single_tracebacks()
LOOKALIKES = [name for name in SINGLES if name.startswith("lookalike")]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=250)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "run.log"

    def read(content):
        path.unlink(missing_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return triage(path)

    return read


def verdicts(result):
    return sorted(finding.verdict for finding in result)


def assert_as_listed(result, name):
    expected, hazard = EXPECTED[name]
    assert (verdicts(result), result.problems) == (expected, []), name
    assert all(hazard in finding.hazards if hazard else not finding.hazards for finding in result), name


def test_every_sample_is_listed():
    assert {path.stem for path in LOGS.glob("*.log")} == set(EXPECTED)


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_forms_keep_the_verdict(read, form):
    for name in EXPECTED:
        assert_as_listed(read(TEXT_FORMS[form](sample(name))), name)


@pytest.mark.parametrize("form", CSV_FORMS)
def test_a_csv_export_keeps_the_verdict(tmp_path, form):
    for name in EXPECTED:
        (tmp_path / "run.csv").write_text(CSV_FORMS[form](sample(name)), newline="")
        assert_as_listed(triage(tmp_path / "run.csv"), name)


@pytest.mark.parametrize("form", BYTE_FORMS)
def test_encodings_keep_the_verdict(read, form):
    for name in EXPECTED:
        assert_as_listed(read(BYTE_FORMS[form](sample(name))), name)


@seeded
@given(
    st.sampled_from(sorted(EXPECTED)),
    st.text("abR019 []():|-_=/.>#é", max_size=30),
    st.sampled_from([" ", ": ", "] ", "|", "\t", ":"]),
    st.sampled_from(sorted(BYTE_FORMS)),
)
def test_any_prefix_keeps_the_verdict(read, name, prefix, separator, encoding):
    text = "".join(
        f"{prefix.replace('9', str(n))}{separator}{line}" for n, line in enumerate(by_line(sample(name)))
    )
    assert_as_listed(read(BYTE_FORMS[encoding](text)), name)


@pytest.mark.parametrize("block_bytes", [150, 1002])
def test_block_boundaries_change_nothing(read, monkeypatch, block_bytes):
    log = "".join("step 1 loss 0.5\n" * 70 + sample(name) for name in EXPECTED)
    log = log.replace("torch 2.", "")  # or the size of a block would decide which release the log names
    whole = read(log)
    monkeypatch.setattr(log_file, "BLOCK_SIZE", block_bytes)
    assert read(log) == read(log.encode("utf-16")) == whole
    for finding in whole:
        number, _, text = finding.evidence[-1].partition(": ")
        assert text in line_patterns.clean(log.splitlines()[int(number) - 1])[0]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_cut_log_is_never_judged_wrongly(read, name):
    text, rng = sample(name), random.Random(name)
    allowed = {*EXPECTED[name][0], "inconclusive"}
    if name == "dataparallel_triton":  # without the replica's traceback, it is just some TypeError
        allowed.add("unknown")
    if name == "capture_breaks_other_thread":  # any frame can raise it, so half a message says nothing
        allowed.add("unknown")
    if name == "dynamo_switched_off":  # without its stated cause, the second error is the thread bug's
        allowed.add("thread-bug")
    line_ends = [i + 1 for i, character in enumerate(text) if character == "\n"]
    for cut in line_ends + [end - 9 for end in line_ends] + rng.choices(range(len(text)), k=40):
        assert set(verdicts(read(text[:cut]))) <= allowed, f"[:{cut}]"
        assert set(verdicts(read(text[cut:]))) <= allowed, f"[{cut}:]"


@pytest.mark.parametrize("outer", SINGLES)
def test_a_nested_traceback_changes_neither_verdict(read, outer):
    lines, rng = by_line(SINGLES[outer][0]), random.Random(outer)
    for inner, (text, verdict) in SINGLES.items():
        for at in rng.choices(range(2, len(lines)), k=4):
            result = read("".join([*lines[:at], text, *lines[at:]]))
            assert verdicts(result) == sorted([SINGLES[outer][1], verdict]), (inner, at)


@seeded
@given(
    st.lists(st.sampled_from(sorted(SINGLES)), min_size=2, max_size=4), st.integers(0, 10**6), st.booleans()
)
def test_shuffled_ranks_keep_their_verdicts(read, names, seed, numbered):
    streams = [
        [f"[rank{rank}]: {line}" for line in by_line(SINGLES[name][0])] for rank, name in enumerate(names)
    ]
    text = TEXT_FORMS["grep -n" if numbered else "timestamp"](interleave(streams, random.Random(seed)))
    assert verdicts(read(text)) == sorted(SINGLES[name][1] for name in names)


@seeded
@given(
    st.sampled_from(sorted(SINGLES)),
    st.integers(2, 4),
    st.integers(0, 10**6),
    st.sampled_from([by_line, by_frame]),
)
def test_threads_that_fail_alike_keep_their_verdict_when_shuffled(read, name, threads, seed, split):
    text, verdict = SINGLES[name]
    shuffled = interleave([split(text)] * threads, random.Random(seed))
    assert verdicts(read(shuffled)) == verdicts(read(BYTE_FORMS["cr"](shuffled))) == [verdict] * threads


@seeded
@given(
    st.lists(st.sampled_from(sorted(SINGLES)), min_size=2, max_size=4),
    st.integers(0, 10**6),
    st.sampled_from([by_line, by_frame]),
)
def test_shuffling_never_adds_a_thread_bug(read, names, seed, split):
    found = verdicts(read(interleave([split(SINGLES[name][0]) for name in names], random.Random(seed))))
    expected = [SINGLES[name][1] for name in names]
    assert len(found) == len(names)
    assert found.count("thread-bug") <= expected.count("thread-bug")
    assert found.count("unknown") == expected.count("unknown")


@pytest.mark.parametrize("split", [by_line, by_frame])
def test_shuffled_and_cut_lookalikes_are_never_a_thread_bug(read, split):
    for seed in range(600):
        rng = random.Random(seed)
        names = ["lookalike_symbolic_trace", *rng.choices(LOOKALIKES, k=rng.randint(1, 2))]
        text = interleave([split(SINGLES[name][0]) for name in names], rng)
        cut = rng.randrange(len(text))
        assert "thread-bug" not in verdicts(read(text[:cut])) + verdicts(read(text[cut:])), seed


@seeded
@given(st.sampled_from(sorted(EXPECTED)), st.lists(st.tuples(st.integers(0, 4000), st.binary(max_size=20))))
def test_damage_never_crashes_the_reader_or_its_views(read, name, insertions):
    damaged = bytearray(sample(name).encode())
    for at, junk in insertions:
        damaged[at:at] = junk
    result = read(bytes(damaged))
    assert (str(result) + result.to_csv() + result._repr_html_()).replace("\n", "").isprintable()
