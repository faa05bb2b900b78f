"""What only the notebooks of earlier releases need. Users keep copies of those, so they must still run.

Nothing in today's notebooks uses this folder. The packages `experiment`, `notebook`, `plots` and `report`
add it to their search path, so that each module here can be imported under the name that it used to have.
"""
