"""Prints a line of JSON that says of each test whether this machine can run it."""

import json
import sys

import pytest


class Listing:
    def __init__(self):
        self.can_run = {}

    def pytest_itemcollected(self, item):
        self.can_run[item.nodeid] = False

    def pytest_collection_finish(self, session):
        self.can_run |= {item.nodeid: True for item in session.items}


if __name__ == "__main__":
    listing = Listing()
    status = pytest.main(["--collect-only", "-qq"], plugins=[listing])
    print(json.dumps(listing.can_run))
    sys.exit(status)
