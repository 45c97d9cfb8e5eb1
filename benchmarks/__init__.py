"""Checks and times jflash beside its peers. docs/performance.md describes the method.

`suites/` lists the cases, and `peers/` says how each library is called. `runner.py` gives each
case to a process of `worker.py`, and stores what it finds in the format of `results.py`.
`report/` turns that into tables and charts, which `publish.py` puts into the manual.
"""
