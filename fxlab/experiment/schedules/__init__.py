"""Random schedules: small threaded programs in a forced order, judged by rules and not by known races.

A schedule is a plain torch script: prelude.py, and then the lines that generate.py makes from the steps in
steps.py. studies/schedules.py runs them, and shrinks one that fails. It also runs the programs of
race_free.py, which look for harm that the guard does.
"""

from pathlib import Path

PRELUDE = Path(__file__).with_name("prelude.py")
