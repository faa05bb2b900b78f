"""Give a recompute the numbers that its forward pass drew, whoever else drew in between.

After a job has saved the generator's state, each of its draws compares the state that it finds with the one
that its last draw left. A difference is a gap: someone else has used the generator. The gap is recorded under
the job's place on its Track. A recompute walks the same track from the save, and jumps at each gap.
"""

import collections
import dataclasses
import itertools
import math
import weakref
from typing import Any, NamedTuple

import torch

from .hand_overs import mine
from .streams import Claim, fingerprint, in_backward, my_claim

GAPS_AFTER_A_SAVE = 4096
REMEMBERED = 8192  # gaps, at 2.6 kB each; and saves, so that a copy of a saved state can be recognised
WAYS_OUT = (
    "Run the backward pass sooner, give the other threads a torch.Generator of their own, or keep the very "
    "tensor that get_rng_state() returned."
)


class History:
    """What the tracks of one job share. Its helpers have a history of their own."""

    def __init__(self) -> None:
        self.budget = GAPS_AFTER_A_SAVE
        self.lost: float = -1  # the time of the latest gap that has been forgotten


@dataclasses.dataclass(eq=False, slots=True)
class Track:
    """A place in a job's sequence of draws. A copy that is kept for a later recompute is called a mark."""

    name: int  # changes at each gap and seed, so that a state that comes twice is two places
    left: int  # the fingerprint of the state that the job last left
    history: History
    helpers: History
    since: int = 0  # the time of the mark
    block: Claim | None = None  # the recompute that follows this track, if any
    state: Any = None  # in a recompute: the state that it last left
    handed_over: Any = None  # how often work has been handed over from this place, in each way
    step: float = 0  # how often it has saved since it left that state; infinite when it comes to draw
    node: int = 0  # in a mark: autograd's number for the thread's latest node
    is_save: bool = False  # in a mark: whether it is a save, and not a seed or a restore
    is_used: bool = False


class Gap(NamedTuple):
    resumed: Any  # a copy of the generator as the job found it; None where recording stopped
    step: float
    history: History
    time: int


_clock = itertools.count()
_gaps: collections.OrderedDict[tuple[int, int], Gap] = collections.OrderedDict()
_marks: collections.deque[Track] = collections.deque(maxlen=REMEMBERED)
_kept: weakref.WeakKeyDictionary[Any, Track] = weakref.WeakKeyDictionary()  # by the saved tensor's storage
_before_threads: list[Track] = []  # stands for the states that were saved before the guard listened


def my_tracks(claim: Claim) -> list[Track]:
    """The tracks that this thread's draws under a `claim` extend, or follow."""
    job = mine.job
    if claim.replay and claim.job is job:
        return claim.replay
    given = job.notes.get("tracks")
    if not given:
        return job.tracks
    if block := given[0].block:
        return job.tracks if block.has_ended else given
    return job.tracks + given if given[0].history.budget > 0 else job.tracks


def catch_up(tracks: list[Track], generator: Any, to_draw: bool = False) -> None:
    """Before a draw or a save: record the gap that another thread has made, or in a recompute repeat it."""
    for track in tracks:
        track.step += math.inf if to_draw else 1
    if tracks[0].block:
        return _follow(tracks, generator)
    found = fingerprint(generator.get_state())
    for track in tracks:
        is_gap = found != track.left
        # With no saved tensor alive only a copy can be replayed, which must not slow draws for ever.
        track.history.budget -= is_gap or not _kept
        if track.history.budget <= 0:
            _give_up(track)
        elif is_gap:
            _record(track, generator.clone_state())
            _jump(track, found)


def moved(tracks: list[Track], generator: Any, is_seed: bool = False) -> None:
    """After this thread's own draw, or its seed or restore."""
    state = generator.get_state()
    left = fingerprint(state)
    for track in tracks:
        track.left, track.state, track.handed_over, track.step = left, state, None, 0
        if is_seed:
            track.name = hash((track.name, left, 0))


def _jump(track: Track, found: int) -> None:
    track.name, track.left = hash((track.name, track.left)), found


def _record(track: Track, resumed: Any) -> None:
    _gaps[track.name, track.left] = Gap(resumed, track.step, track.history, next(_clock))
    if len(_gaps) > REMEMBERED:
        _, oldest = _gaps.popitem(last=False)
        oldest.history.lost = max(oldest.history.lost, oldest.time)


def _give_up(track: Track) -> None:
    if track in mine.job.tracks:
        _record(track, None)  # a recompute is right as far as this place
        mine.job.tracks = []
    else:
        track.history.lost = math.inf


def _follow(tracks: list[Track], generator: Any) -> None:
    for track in tracks:
        is_lost = track.history.lost >= track.since
        while not is_lost and (gap := _gaps.get((track.name, track.left))) and gap.step <= track.step:
            is_lost = gap.resumed is None
            if not is_lost:
                track.state = gap.resumed.get_state()
                _jump(track, fingerprint(track.state))
        if is_lost:
            raise RuntimeError(
                "fxlab.guard cannot replay this checkpoint's random numbers: since its forward pass there "
                f"have been more draws beside other threads than its memory limit allows. {WAYS_OUT}"
            )
    if len({track.left for track in tracks}) > 1:
        raise RuntimeError(
            "fxlab.guard cannot replay this checkpoint's random numbers: the same state was saved or seeded "
            f"more than once, and other threads' draws gave each forward pass different numbers. {WAYS_OUT}"
        )
    if tracks[0].state is not None:
        generator.set_state(tracks[0].state)


def mark(claim: Claim, saved: Any = None) -> Track:
    """Remember this place, where the thread has seeded or restored, or has `saved` the state in a tensor."""
    job, tracks = mine.job, my_tracks(claim)
    if not (tracks and tracks[0].block):
        if not job.tracks:
            left = fingerprint(claim.stream.generator.get_state())
            job.tracks = [Track(next(_clock), left, History(), History())]
        tracks = job.tracks
        tracks[0].history.budget = tracks[0].helpers.budget = GAPS_AFTER_A_SAVE
        if tracks[0].helpers.lost == math.inf:
            tracks[0].helpers = History()
    tracks[0].handed_over = None
    since = tracks[0].since if tracks[0].block else next(_clock)
    node = torch.autograd._get_sequence_nr() - 1
    _marks.append(place := dataclasses.replace(tracks[0], since=since, node=node, block=None, state=None))
    if saved is not None:
        _kept[saved.untyped_storage()], place.is_save = place, True
    return place


def mark_earlier_saves(claim: Claim) -> None:
    """The first other thread is starting, and this one may be between a forward and a backward pass."""
    _before_threads[:] = [mark(claim)]


def supersede(restored: Any) -> None:
    """A saved state has been `restored` outside a backward pass, so a replay is of what follows now."""
    if place := _kept.pop(restored.untyped_storage(), None):
        place.left = 0


def repeats_a_seed(claim: Claim, left: int) -> bool:
    """Whether this thread is in a recompute whose forward pass wrote the same state at this point."""
    names = {hash((track.name, left, 0)) for track in my_tracks(claim) if track.block}
    return bool(names) and any(place.name in names for place in _marks.copy())


def begin(block: Claim, left: int, restored: Any) -> None:
    """Make a `block` replay the draws that followed a state. `restored` is its tensor, or None for a seed."""
    place = None if restored is None else _kept.get(restored.untyped_storage())
    if place and place.left == left:
        places = [place]
    else:  # a copy or a seed, which could stand for any mark that has this state
        places = _likeliest([place for place in _marks.copy() if place.left == left])
    for place in places:
        place.is_used = True
    if not places:
        places = [Track(0, left, History(), History())]
        if restored is not None and _gaps and len(_marks) == REMEMBERED:  # its mark may have been forgotten
            places[0].history.lost = math.inf
        elif restored is not None:
            places = _before_threads or places
    state = block.stream.generator.get_state()
    block.replay = [dataclasses.replace(place, left=left, block=block, state=state) for place in places]


def _likeliest(places: list[Track]) -> list[Track]:
    """Prefer marks from the forward of the running autograd.Function, then this job's, then unused ones."""
    running = torch._C._current_autograd_node()
    in_forward = [place for place in places if running and place.node == running._sequence_nr()]
    places = [place for place in in_forward if place.is_save] or in_forward or places
    histories = [track.history for track in mine.job.tracks]
    places = [place for place in places if place.history in histories] or places
    return [place for place in places if not place.is_used] or places[-1:]


def for_a_helper(way: object, _: object) -> list[Track] | None:
    """The tracks for work that is being handed over. A recompute hands it over again, from the same place."""
    tracks = my_tracks(my_claim())
    if not tracks or not (tracks[0].block or (tracks[0].helpers.budget > 0 and not in_backward())):
        return None
    given = []
    for track in tracks if tracks[0].block else tracks[:1]:
        track.handed_over = track.handed_over or collections.Counter()
        track.handed_over[way] += 1
        name = hash((track.name, track.left, way, track.handed_over[way]))
        # No state has the fingerprint 0, so the helper's first draw is always a gap.
        given.append(Track(name, 0, track.helpers, track.helpers, track.since, track.block))
    return given
