"""Runs pytest on the given files, for Bazel."""

import sys

import pytest

sys.exit(pytest.main(sys.argv[1:]))
