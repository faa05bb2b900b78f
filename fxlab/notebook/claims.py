"""Check what a notebook's text says against what its cells found."""

from collections.abc import Callable, Iterable

from ..experiment.shipped_results import recording
from ..pages.notes import note
from ..results import Result

PROSE_TORCH = "2.11.0"


class Claims:
    """The methods of `lab` that judge a result."""

    torch: str
    _fail: Callable[[str], None]

    def check(self, text: str, holds: object) -> None:
        """Show `text` with a tick if `holds` is true, and raise if not: check("it died", died)."""
        if not holds:
            raise AssertionError(f"This does not hold on torch {self.torch}: {text}")
        note(f"Checked: {text}", ok=True)

    def by_luck(self, text: str, holds: object) -> None:
        """Say whether `text` `holds` in an unforced run, and never raise: by_luck("it died", died)."""
        note(
            f"Here {text}." if holds else f"This run differs from the text: it is not so that {text}.",
            None if holds else False,
        )

    def claim(self, text: str, holds: object, torch: str | None = None, quiet: bool = False) -> None:
        """Like check() on torch 2.11.0. On another release, only say whether `text` `holds`.

        For a cell that ran in the kernel, pass its `torch`: claim("it raised", raised, torch.__version__)
        With `quiet`, a claim that holds shows nothing.
        """
        version = (torch or self.torch).partition("+")[0]
        if holds:
            if not quiet:
                self.check(text, holds)
        elif version == PROSE_TORCH:
            self._fail(f"This does not hold on torch {version}: {text}")
        else:
            note(f"Not so on torch {version}: {text}", ok=False)

    def title(self, finding: str, topic: str) -> str:
        """Return the `finding` on torch 2.11.0, and the `topic` on another: title("It dies", "A race")."""
        return finding if self.torch == PROSE_TORCH else f"{topic}, on torch {self.torch}"

    def expect(self, results: Result | Iterable[Result], quiet: bool = False) -> None:
        """Raise unless `results` have the outcomes recorded for this torch: expect(lab.run("rng-rewind")).

        On a release with no recording, say so and go on. With `quiet`, agreement shows nothing.
        """
        found = [results] if isinstance(results, Result) else list(results)
        known = _expectations(self.torch)
        new, exempt, surprises = 0, [], []
        for result in found:
            expected, which = known.get((result.hazard, result.remedy)), f"{result.hazard}, {result.remedy}"
            if expected is None:
                new += 1
            elif result.outcome not in (expected, "hang") and _up_to_the_machine(result):
                exempt.append(f"{which}: {result.outcome}")
            elif result.outcome != expected:
                surprises.append(f"{which}: not {expected} but {result.outcome}: {result.detail}")
        if surprises:
            self._fail(f"Unexpected on torch {self.torch}:\n" + "\n".join(surprises))
        elif new:
            note(
                f"Not checked: {new} of these {len(found)} have no recorded outcome on torch {self.torch}.",
                ok=False,
            )
        elif not quiet:
            agreed = len(found) - len(exempt)
            note(
                f"Checked: the same outcome as recorded for torch {self.torch} ({agreed} of {len(found)}).",
                ok=bool(agreed),
            )
        if exempt:
            note(f"Not checked, because it depends on the machine: {'; '.join(exempt)}.", ok=False)


def _expectations(torch: str) -> dict[tuple[str, str], str]:
    """The recorded outcomes on this release, by hazard and remedy."""
    known = [*recording("versions").where(torch=torch), *recording("whole-grid").where(torch=torch)]
    return {(result.hazard, result.remedy): result.outcome for result in known}


def _up_to_the_machine(result: Result) -> bool:
    """Absent hardware, or (unguarded) what a use after free happens to find."""
    if result.hazard == "cudagraph-tls" and result.get("device") == "cuda":  # a CPU covers a part only
        return True
    if result.hazard == "device-guard" and result.remedy != "guard":
        return True
    return result.outcome == "unavailable" and result.hazard in (
        "device-guard",
        "triton-autotuner",
        "caching-autotuner",
    )
